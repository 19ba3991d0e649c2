"""The four ways to write one answer: token by token, or with blocks that the model drafts."""

from __future__ import annotations

from collections.abc import Callable

from constrained.arrays import Array
from constrained.automaton.grammar_state import GrammarState
from constrained.automaton.thinking import ThinkingState
from constrained.boxes.blocks import BlockDecoder
from constrained.engine.answer import Answer
from constrained.engine.scheduler import Task


def slow(answer: Answer, until: Callable[[int], bool] = lambda _: False) -> Task[None]:
    """Token by token. Forced tokens ride along with the next choice."""
    while not answer.state.finish_reason:
        forced = answer.forced(answer.state)
        stops = [i for i, token in enumerate(forced) if until(token)]
        forced = forced[: stops[0] + 1] if stops else forced
        is_last = bool(forced and (stops or forced[-1] in answer.model.vocabulary.eos))
        ahead = forced[:-1] if is_last else forced
        yield [query := answer.query(ahead, len(ahead) + 1)]
        assert query.logits is not None
        for row in query.logits:
            answer.write(token := answer.choose(row), row)
        if until(token):
            return


def _think(answer: Answer) -> Task[None]:
    """Thinking is not drafted in blocks."""
    while isinstance(answer.state, ThinkingState):
        yield from slow(answer, lambda _: True)


def in_blocks(answer: Answer) -> Task[None]:
    """A block a pass. In hybrid mode, an uncertain one is finished token by token."""
    yield from _think(answer)
    decoder = _decoder(answer)
    while not answer.state.finish_reason:
        if answer.is_inside_block:
            yield from slow(answer, decoder.stops.__contains__)
            answer.is_inside_block = False
            continue
        yield [query := answer.query([], 0, draft=True)]
        assert query.logits is not None
        block = decoder.decode(answer.state, query.logits, answer.history)
        for slot, (token, logprob) in enumerate(zip(block.tokens, block.logprobs, strict=True)):
            answer.append(token, logprob, block.overrules.get(slot))
        answer.is_inside_block = block.uncertain


def verified(answer: Answer) -> Task[None]:
    """Each pass checks the last draft against the causal logits, and drafts the next block."""
    yield from _think(answer)
    decoder, eos = _decoder(answer), answer.model.vocabulary.eos
    guess: list[int] = []
    while not answer.state.finish_reason:
        states = [answer.state, *answer.state.valid_prefix(guess)]
        guess = guess[: len(states) - 1] + answer.forced(states[-1])
        ahead = [token for token in guess if token not in eos]
        # The model learned to draft only from where a block starts.
        so_far = answer.result.tokens[-1:] + ahead
        drafts = ahead == guess and (not so_far or so_far[-1] in decoder.stops)
        yield [query := answer.query(ahead, len(ahead) + 1, draft=drafts)]
        assert query.logits is not None
        for i, row in enumerate(query.logits[: len(ahead) + 1]):
            answer.write(token := _checked(answer, row, guess[i : i + 1]), row)
            if guess[i : i + 1] != [token]:
                break
        guess = guess[i + 1 :]
        if drafts and i == len(ahead) and token not in (*eos, *decoder.stops):
            guess = decoder.draft(answer.state, query.logits[i + 2 :])  # slot 0 is just written


def _checked(answer: Answer, row: Array, drafted: list[int]) -> int:
    """The causal choice, or a drafted coordinate within the tolerance of it."""
    token, tolerance = answer.choose(row), answer.request.tolerance
    if tolerance and drafted and drafted[0] != token and isinstance(answer.state, GrammarState):
        ours, theirs = answer.state.value_of(token), answer.state.value_of(drafted[0])
        if ours is not None and theirs is not None and abs(ours - theirs) <= tolerance:
            return drafted[0]
    return token


def _decoder(answer: Answer) -> BlockDecoder:
    assert answer.model.blocks
    request, padding = answer.request, answer.model.blocks.padding
    doubt = request.doubt if request.mode == "hybrid" else None
    return BlockDecoder(answer.state, padding, answer.sampler, doubt, request.draw_coordinates)


TASKS: dict[str, Callable[[Answer], Task[None]]] = {
    "slow": slow,
    "fast": in_blocks,
    "hybrid": in_blocks,
    "verified": verified,
}
