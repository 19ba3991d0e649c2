import pytest
import torch
import transformers
from conftest import SINGLE, box

from constrained import (
    Automaton,
    ConstrainedError,
    Grammar,
    InputError,
    LogitsProcessor,
    box_grammar,
    parse_boxes,
)

EOS, SIZE, BUDGET = SINGLE.eos[0], len(SINGLE), 24
GRAMMAR = box_grammar(labels=["cat", "dog"])
AUTOMATON = Automaton(GRAMMAR, SINGLE)
PROMPTS = {
    "input_ids": torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]),
}
ONE = {"input_ids": torch.tensor([[5, 6, *SINGLE.encode(box(1, 2, 3, 4)), 5, 6]])}
IDS = {"vocab_size": SIZE, "eos_token_id": EOS, "pad_token_id": 0, "bos_token_id": 1}


def gpt(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, initializer_range=1.0, **IDS)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module")
def model():
    return gpt(0)


def run(model, processor, inputs, **options):
    """The answers, each checked to be a whole sentence that the report agrees with."""
    output = model.generate(**inputs, **processor.arguments, **options)
    width = (
        1 if model.config.is_encoder_decoder else inputs.get("input_ids", output[:, :0]).shape[1]
    )
    answers = []
    for row in output:
        tokens = row[width:].tolist()
        tokens = tokens[: tokens.index(EOS) + 1]
        processor.automaton.grammar.check(SINGLE.decode(tokens))
        assert processor.report(row).tokens == tokens
        answers.append(tokens)
    return answers


@pytest.fixture
def processor():
    return LogitsProcessor(AUTOMATON, max_new_tokens=BUDGET)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 4, "top_p": 0.9, "temperature": 5.0},
        {"num_beams": 4, "num_return_sequences": 3},
        {"num_beams": 3, "do_sample": True},
        {"min_new_tokens": BUDGET, "forced_eos_token_id": EOS},
    ],
    ids=str,
)
def test_every_way_of_decoding(model, processor, options):
    answers = run(model, processor, PROMPTS, **options)
    assert len(answers) == 2 * options.get("num_return_sequences", 1)


def test_more_beams_than_tokens(model):
    processor = LogitsProcessor(Automaton(Grammar('start: "ab" | "xyz"'), SINGLE), max_new_tokens=6)
    assert run(model, processor, ONE, num_beams=6)


def test_drafts_do_not_change_greedy_output(model, processor):
    expected = run(model, processor, ONE)
    assert run(model, processor, ONE, assistant_model=gpt(1)) == expected
    assert run(model, processor, ONE, assistant_model=gpt(0)) == expected
    assert run(model, processor, ONE, prompt_lookup_num_tokens=4) == expected


def test_reuse_equals_a_fresh_processor(model, processor):
    ids = ONE["input_ids"]
    output = model.generate(ids, **processor.arguments)
    for prompt in output, ids, ids, torch.cat([ids, ids[:, :1]], 1), ids[:, :3], ids.repeat(2, 2):
        fresh = LogitsProcessor(AUTOMATON, max_new_tokens=BUDGET)
        inputs = {"input_ids": prompt}
        assert run(model, processor, inputs) == run(model, fresh, inputs)


def test_embeddings_and_encoder_decoders(model, processor):
    embeddings = {"inputs_embeds": model.get_input_embeddings()(PROMPTS["input_ids"])}
    assert len(run(model, processor, embeddings)) == 2
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **IDS)
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    for options in {}, {"num_beams": 2}:
        assert len(run(t5, processor, PROMPTS, **options)) == 2


def test_raw_logits_are_left_alone(model, processor):
    options = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**ONE, **processor.arguments, **options)
    assert torch.stack(output.logits).isfinite().all()


def test_a_conflict_is_named(model, processor):
    openers = [SINGLE.special["<ref>"], SINGLE.special["<box>"]]
    with pytest.raises(InputError, match="suppress_tokens"):
        run(model, processor, ONE, suppress_tokens=openers)


def test_paged_generation_is_refused(model, processor):
    with pytest.raises((NotImplementedError, ValueError), match="continuous batching|paged"):
        run(model, processor, ONE, cache_implementation="paged")
    with pytest.raises(ConstrainedError, match="paged"):
        processor.report([5, 6, 7])


def insist_on(text, processor):
    """Decode with a model that wants `text`, whatever has been written in its place."""
    ids = torch.zeros(1, 1, dtype=torch.long)
    for wanted in [*SINGLE.encode(text), EOS]:
        scores = torch.zeros(1, SIZE)
        scores[0, wanted] = 9
        ids = torch.cat([ids, processor(ids, scores).argmax(1, keepdim=True)], 1)
        if ids[0, -1] == EOS:
            break
    return processor.report(ids[0])


def test_a_forced_corner_is_reported_and_left_out():
    processor = LogitsProcessor(Automaton(box_grammar(kinds=["box"]), SINGLE))
    report = insist_on(box(500, 20, 400, 30) + box(1, 2, 3, 4), processor)
    assert (report.overruled, report.finish_reason) == ({3: "geometry"}, "stop")
    found = parse_boxes(report)
    assert found.xyxy.tolist() == [[1, 2, 3, 4]]
    assert [problem.kind for problem in found.problems] == ["geometry"]


def test_why_an_answer_ended():
    def reason(text, budget):
        return insist_on(text, LogitsProcessor(AUTOMATON, max_new_tokens=budget)).finish_reason

    assert reason(box(1, 2, 3, 4), 7) == "stop"
    assert reason(box(1, 2, 3, 4) * 2, 12) == "budget"
    assert reason(box(1, 2, 3, 4) * 3, None) == "stop"


def test_a_prompt_may_hold_the_last_answer_without_its_end(model, processor):
    prompt = model.generate(**ONE, **processor.arguments)[:, :-1]
    fresh = LogitsProcessor(AUTOMATON, max_new_tokens=BUDGET)
    assert run(model, processor, {"input_ids": prompt}) == run(model, fresh, {"input_ids": prompt})


def test_a_checkpoints_ban_on_repeats_is_switched_off():
    model, processor = gpt(0), LogitsProcessor(Automaton(Grammar('start: ("x" | "y")~12'), SINGLE))
    model.generation_config.no_repeat_ngram_size = 2
    for options in {}, {"no_repeat_ngram_size": 0}:
        assert len(run(model, processor, ONE, max_new_tokens=20, **options)[0]) == 13
