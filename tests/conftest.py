import pytest
from reference import vocabulary_of

from constrained import Vocabulary, load_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TAGS = ["<ref>", "</ref>", "<box>", "</box>", "<null>"]
WORDS = [
    "cat",
    "dog",
    " dog",
    "None",
    "none",
    "><",
    "></",
    "box",
    "ref",
    ">cat",
    "t<",
    "10",
    "0><5",
]


def box_vocabulary(single_tokens):
    """Bytes and a few longer tokens, some of which cut across tags and numbers."""
    texts = [bytes([i]) for i in range(256)] + WORDS
    return vocabulary_of(texts, TAGS + [f"<{i}>" for i in range(1001)] if single_tokens else [])


SINGLE, SPELLED = box_vocabulary(True), box_vocabulary(False)


def box(*values):
    return "<box>" + "".join(f"<{value}>" for value in values) + "</box>"


@pytest.fixture(params=[SINGLE, SPELLED], ids=["single", "spelled"])
def vocabulary(request):
    return request.param


@pytest.fixture(scope="session")
def smol_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def smol_vocabulary(smol_tokenizer):
    return Vocabulary.from_tokenizer(smol_tokenizer)


@pytest.fixture(scope="session")
def smol_model():
    return load_model(SMOLLM, device="cpu")
