"""Recovers each token's true bytes from a tokenizer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from constrained.errors import InputError

_TAG = re.compile(r"<.+>", re.DOTALL)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards in turn.
_HIDDEN = [*range(33), *range(127, 161), 173]
_UNHIDE = str.maketrans({0x100 + i: byte for i, byte in enumerate(_HIDDEN)})


class TokenTable(NamedTuple):
    tokens: list[bytes | None]
    special: dict[str, int]
    eos: list[int]
    strips_space: bool


def read_tokenizer(tokenizer: Any) -> TokenTable:
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    if hasattr(tokenizer, "instruct_tokenizer"):  # Mistral's, which holds the plain one
        tokenizer = tokenizer.instruct_tokenizer.tokenizer
    if hasattr(tokenizer, "n_words") and hasattr(tokenizer, "id_to_piece"):
        return _read_mistral(tokenizer)
    if hasattr(tokenizer, "token_byte_values"):
        return _read_tiktoken(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "get_added_tokens_decoder"):
        raise InputError(
            f"cannot read the bytes of {type(tokenizer).__name__}'s tokens: load the fast "
            "tokenizer, or pass the bytes to Vocabulary yourself"
        )
    steps = list(_steps(orjson.loads(backend.decoder.__getstate__()) if backend.decoder else None))
    to_bytes, strips_space = _decoding(steps, type(tokenizer).__name__)

    added = backend.get_added_tokens_decoder()
    ids = backend.get_vocab(with_added_tokens=False)
    tokens: list[bytes | None] = [None] * (1 + max([*ids.values(), *added]))
    for text, token in ids.items():
        tokens[token] = to_bytes(text)
    flagged = set(getattr(tokenizer, "all_special_ids", ()))
    special = {backend.id_to_token(token): token for token in flagged if token is not None}
    for token, entry in added.items():
        is_tag = _TAG.fullmatch(entry.content) and not _BYTE_TOKEN.match(entry.content)
        if entry.special or is_tag:
            special[entry.content] = token
        else:
            tokens[token] = to_bytes(entry.content)
    for token in special.values():
        tokens[token] = None
    eos = getattr(tokenizer, "eos_token_id", None)
    return TokenTable(tokens, special, [] if eos is None else [eos], strips_space)


def _steps(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder and decoder["type"] == "Sequence":
        for inner in decoder["decoders"]:
            yield from _steps(inner)
    elif decoder:
        yield decoder


def _decoding(steps: list[dict[str, Any]], name: str) -> tuple[Callable[[str], bytes], bool]:
    """How a decoder turns one token into bytes, and whether it drops the text's first space."""
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return _from_byte_level, False
    replacements, strips_space, is_exact = [], False, bool(steps)
    for step in steps:
        match step:
            case {"type": "Metaspace"}:
                replacements.append((step["replacement"], " "))
                strips_space = step.get("prepend_scheme") != "never"
            case {"type": "Replace", "pattern": {"String": old}}:
                replacements.append((old, step["content"]))
            case {"type": "Strip", "content": " ", "start": 0 | 1, "stop": 0} if "Fuse" in kinds:
                strips_space = step["start"] == 1
            case _:
                is_exact &= step["type"] in ("ByteFallback", "Fuse")
    if not is_exact:
        decoder = " + ".join(sorted(kinds)) or "none"
        raise InputError(
            f"{name} is lossy (its decoder is {decoder}): the text is not the tokens' bytes "
            "joined, so a grammar cannot check it"
        )

    def to_bytes(text: str) -> bytes:
        if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(byte[1])
        for old, new in replacements:
            text = text.replace(old, new)
        return text.encode()

    return to_bytes, strips_space


def _from_byte_level(text: str) -> bytes:
    try:
        return text.translate(_UNHIDE).encode("latin-1")
    except UnicodeEncodeError:  # an added token in plain text, which the decoder passes through
        return text.encode()


def _read_tiktoken(encoding: Any) -> TokenTable:
    tokens: list[bytes | None] = [None] * encoding.n_vocab
    for data in encoding.token_byte_values():
        tokens[encoding.encode_single_token(data)] = data
    special = {text: encoding.encode_single_token(text) for text in encoding.special_tokens_set}
    eos = [special["<|endoftext|>"]] if "<|endoftext|>" in special else []
    return TokenTable(tokens, special, eos, False)


def _read_mistral(tokenizer: Any) -> TokenTable:
    """mistral-common's Tekken, which gives bytes, or its SentencePiece, which gives pieces."""
    is_tekken = hasattr(tokenizer, "id_to_byte_piece")
    steps = [{"type": "Metaspace", "replacement": "\u2581"}, {"type": "ByteFallback"}]
    to_bytes, _ = _decoding(steps, "SentencePiece")
    flagged = {*tokenizer.special_ids, tokenizer.unk_id} & set(range(tokenizer.n_words))
    read = tokenizer.id_to_byte_piece if is_tekken else lambda i: to_bytes(tokenizer.id_to_piece(i))
    tokens = [None if token in flagged else read(token) for token in range(tokenizer.n_words)]
    special = {tokenizer.id_to_piece(token): token for token in flagged}
    return TokenTable(tokens, special, [tokenizer.eos_id], not is_tekken)
