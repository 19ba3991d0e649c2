"""What a format's file says in its comments, such as `// @scale 1000`."""

from __future__ import annotations

import re

import orjson

from constrained.errors import GrammarError, point_at

TASKS = "categories", "matches", "phrase", "all", "text", "find_text", "region", "point"

_FACT = re.compile(r"^[^\S\n]*//[^\S\n]*@(\S+)[^\S\n]*(.*?)[^\S\n]*$", re.MULTILINE)
_KEYS = {"scale", "offset", "escape", "end", "block_end", "model", "join", "skip"}
_KEYS |= {"token", "outlines", "key.box", "key.point", "key.label"}
_KEYS |= {f"prompt.{task}" for task in TASKS}


def has_facts(text: str) -> bool:
    """Whether a grammar file is a box format."""
    return any(key.lower() == "scale" for key, _ in _FACT.findall(text))


class Facts:
    """`scale` is None for a format that counts pixels. docs/box-formats.md explains each fact."""

    def __init__(self, text: str) -> None:
        found: dict[str, list[str]] = {}
        for match in _FACT.finditer(text):
            key = match[1].lower()
            try:
                found.setdefault(key, []).append(_value(key, match[2]))
            except (ValueError, re.error, OverflowError, RecursionError) as error:
                raise GrammarError(point_at(text, match.start(1), f"bad fact: {error}")) from None
        last = {key: values[-1] for key, values in found.items()}
        if "scale" not in last:
            raise GrammarError("a box format needs a line such as `// @scale 1000`")
        self.scale = None if last["scale"].lower() == "pixels" else float(last["scale"])
        self.offset, self.join = float(last.get("offset", 0)), last.get("join")
        self.ends, self.models = found.get("end", []), found.get("model", [])
        self.block_ends, self.escapes = tuple(found.get("block_end", ())), "escape" in last
        self.tokens, self.has_outlines = found.get("token", []), "outlines" in last
        self.label_keys = [key.lower().encode() for key in found.get("key.label", ())]
        self.coordinate_keys = {  # each with the count of its numbers
            key.lower().encode(): count
            for kind, count in (("key.box", 4), ("key.point", 2))
            for key in found.get(kind, ())
        }
        self.skip = last.get("skip", "(?!)")
        self.prompts = {task: last[key] for task in TASKS if (key := f"prompt.{task}") in last}


def _value(key: str, text: str) -> str:
    if key not in _KEYS:
        raise ValueError(f"the facts are {', '.join(sorted(_KEYS))}")
    value: str = orjson.loads(text) if text.startswith('"') else text
    if key in ("end", "token") and not value:
        raise ValueError(f"{key} needs a text")
    if key == "offset" and not 0 <= float(value) < 1:
        raise ValueError("an offset lies from 0 up to 1")
    if key == "scale" and value.lower() != "pixels" and not 0 < float(value) < 1e9:
        raise ValueError("a scale is a positive number, or the word pixels")
    if key == "skip":
        re.compile(f"(?:{value})".encode())
    if key == "escape" and value.lower() != "json":
        raise ValueError("the only escape is json")
    return value
