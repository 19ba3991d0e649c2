"""Continuous batching: requests join and leave a running batch."""

from __future__ import annotations

import codecs
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from constrained.automaton.automaton import Automaton
from constrained.automaton.result import Result
from constrained.decoding.loop import Job, Loop, Task
from constrained.decoding.modes import TASKS
from constrained.decoding.request import Request
from constrained.decoding.transcript import Transcript
from constrained.errors import ConstrainedError, InputError
from constrained.grammar.grammar import Grammar
from constrained.models.model import Model, Prompt, PromptLike, is_chat
from constrained.sampling.settings import Sampling


class Update(NamedTuple):
    """A request's new text, in whole characters. Its last update has the `result`."""

    id: Hashable
    text: str
    result: Result | None


@dataclass
class _Stream:
    result: Result
    sent: int = 0
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    def update(self) -> Update:
        result, is_over = self.result, self.result.finish_reason is not None
        text = self.decoder.decode(b"".join(result.pieces[self.sent :]), is_over)
        self.sent = len(result.pieces)
        return Update(result.id, text, result if is_over else None)


class Engine:
    """Decodes up to `batch_size` requests at a time, and reads `chunk` prompt tokens a pass.

    A request that fails ends alone, with its `error` on its result.
    """

    def __init__(self, model: Model, *, batch_size: int = 32, chunk: int = 512) -> None:
        self.model = model
        self._loop = Loop(model, batch_size=batch_size, chunk=chunk)
        self._jobs: dict[Hashable, Job] = {}
        self._streams: dict[Job, _Stream] = {}
        self._numbers = count()

    def __len__(self) -> int:
        """The requests that have not ended."""
        return len(self._loop)

    def add(self, request: Request) -> Hashable:
        """Queue a request, at any time. Returns its id, which is a number if it had none."""
        id = request.id
        if id is None:
            id = next(number for number in self._numbers if number not in self._jobs)
        elif id in self._jobs:
            raise InputError(f"a request with the id {id!r} is still running")
        result = Result([], [], None, id=id)
        job = self._jobs[id] = Job(self._task(request, result))
        self._streams[job] = _Stream(result)
        self._loop.waiting.append(job)
        return id

    def _task(self, request: Request, result: Result) -> Task[None]:
        answer = Transcript(self.model, request, result)
        yield from TASKS[request.mode](answer)

    def cancel(self, id: Hashable) -> Result:
        """Stop a request, and return what it has so far."""
        if id not in self._jobs:
            raise InputError(f"no request with the id {id!r} is running")
        job = self._jobs.pop(id)
        self._loop.remove(job)
        result = self._streams.pop(job).result
        result.finish_reason = "cancelled"
        return result

    def step(self) -> list[Update]:
        """Run one forward pass."""
        ended = self._loop.step()
        updates = [self._streams[job].update() for job in self._loop.running]
        for job in ended:
            stream = self._streams.pop(job)
            del self._jobs[stream.result.id]
            if job.error:
                stream.result.finish_reason, stream.result.error = "error", job.error
            updates.append(stream.update())
        return [update for update in updates if update.text or update.result]

    def stream(self, requests: Iterable[Request] = ()) -> Iterator[Update]:
        """Step until all have ended. `requests` are taken only as room comes free."""
        requests = iter(requests)
        while True:
            while len(self) < self._loop.batch_size and (request := next(requests, None)):
                self.add(request)
            if not self:
                return
            yield from self.step()

    def run(self, requests: Iterable[Request] = ()) -> Iterator[Result]:
        """The results, as they end."""
        return (update.result for update in self.stream(requests) if update.result)


def generate(
    model: Model,
    prompts: PromptLike | Iterable[PromptLike],
    grammar: Grammar | Automaton | None,
    *,
    max_tokens: int,
    sampling: Sampling | Sequence[Sampling] | None = None,
    images: Sequence[Any] | None = None,
    batch_size: int = 32,
    **options: Any,
) -> list[Result]:
    """One result for each prompt, in order. Without `sampling` it is greedy.

    `images` has a picture, or a list of them, for each prompt. Other `options` are a Request's.
    If a prompt fails the others still finish, and the error carries them all as `results`.
    """
    listed = [prompts] if is_one_prompt(prompts) else list(prompts)  # type: ignore[arg-type]
    settings = per_prompt("sampling", sampling, len(listed))
    pictures = per_prompt("images", () if images is None else images, len(listed))
    requests = (
        Request(prompt, grammar, max_tokens=max_tokens, sampling=own, images=seen, id=i, **options)  # type: ignore[arg-type]
        for i, (prompt, own, seen) in enumerate(zip(listed, settings, pictures, strict=True))
    )
    done = {result.id: result for result in Engine(model, batch_size=batch_size).run(requests)}
    results = [done[i] for i in range(len(listed))]
    raise_first([result.error for result in results], results)
    return results


def raise_first(errors: Sequence[Exception | None], results: Sequence[Any]) -> None:
    for i, error in enumerate(errors):
        if error:
            if isinstance(error, ConstrainedError):
                error.results = results
            if len(errors) > 1:
                error.add_note(f"It was raised for item {i} of {len(errors)}.")
            raise error


def is_one_prompt(value: Any) -> bool:
    if isinstance(value, str | Prompt) or is_chat(value):
        return True
    if hasattr(value, "ndim"):
        return bool(value.ndim == 1)
    return isinstance(value, Sequence) and len(value) > 0 and hasattr(value[0], "bit_count")


def per_prompt(name: str, value: Any, prompts: int) -> Sequence[Any]:
    """A setting for each prompt, from one for all or from a list."""
    if not isinstance(value, list | tuple) or not value:
        return [value] * prompts
    if len(value) != prompts:
        raise InputError(f"{name} has {len(value)} entries for {prompts} prompts")
    return value
