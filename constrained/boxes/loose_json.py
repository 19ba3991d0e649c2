"""Finds the boxes in JSON as models really write it.

A repairing library would not do here. It gives no positions, which scores and problems need, and
it closes a number that was cut short, which invents a box.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from constrained.boxes.elements import Element, Fault, Span
from constrained.boxes.formats import Format

_NUMBER = rb"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_TOKEN = re.compile(
    rb"""(?:"(?P<double>(?:[^"\\\n]|\\.)*+)" | '(?P<single>(?:[^'\\\n]|\\.)*+)'
          | (?P<bare>[^\s"'{}\[\]:,()]++)) (?P<colon>\s*+:)?
        | ["'][^\n]*+ | [{}\[\]]""",
    re.VERBOSE,
)
_FENCED = re.compile(r"\s*+(?:```(?:json)?(.*?)```(?:\n[^`{]*)?|(.*))", re.DOTALL)


@dataclass
class _Object:
    """An open object. `lists` are the finished runs of numbers, each with the length it needs."""

    start: int
    key: bytes = b""
    keys: set[bytes] = field(default_factory=set)
    awaits_value: bool = False
    depth: int = 0  # of the lists that are open in the current value
    numbers: list[Span] = field(default_factory=list)
    lists: list[tuple[int, list[Span]]] = field(default_factory=list)
    labels: dict[bytes, Span] = field(default_factory=dict)


class JsonCutter:
    """Gives what a Cutter gives. Only the keys that the format's `@key` facts name matter."""

    def __init__(self, format: Format, data: bytes, start: int) -> None:
        self._data, self._facts = data, format.facts
        self._open: list[_Object] = []
        self.elements: list[Element] = []
        self.faults: list[Fault] = []
        self._scan(start)
        self.elements.sort(key=lambda element: element.start)
        if not self.faults:
            self._check_whole(start)

    def _scan(self, at: int) -> None:
        data = self._data
        # Between objects there may be prose, whose apostrophes open no string.
        while (at := at if self._open else data.find(b"{", at)) >= 0:
            if not (token := _TOKEN.search(data, at)):
                break
            at = token.end()
            if kind := next(
                (k for k in ("double", "single", "bare") if token[k] is not None), None
            ):
                self._read_word(token, kind)
            else:
                self._read_mark(token[0], token.start())
        if self._open:
            last = self._open[-1]
            cut = max([last.start, *(element.end for element in self.elements)])
            if last.labels and not last.numbers:
                self._close(len(data))
            self.faults.append(Fault(cut, len(data), "truncated", "it stops inside an object"))

    def _read_mark(self, mark: bytes, at: int) -> None:
        top = self._open[-1] if self._open else None
        if mark == b"{":
            if top and (top.numbers or not (top.awaits_value or top.depth)):
                self._close(at)  # its closing brace is missing
            elif top:
                top.awaits_value = False
            self._open.append(_Object(at))
        elif top and (mark == b"}" or (mark == b"]" and not top.depth and not top.numbers)):
            self._close(at + 1)
        elif top and mark in (b"[", b"]"):
            self._end_list(top)
            top.depth, top.awaits_value = max(top.depth + (1 if mark == b"[" else -1), 0), False

    def _read_word(self, token: re.Match[bytes], kind: str) -> None:
        top, facts = self._open[-1], self._facts
        if token["colon"]:
            key = token[kind].strip().lower()
            self._end_list(top)
            if key in top.keys and top.lists:  # several elements in one object
                self._close(token.start())
                self._open.append(top := _Object(token.start()))
            top.key, top.depth, top.awaits_value = key, 0, True
            top.keys.add(key)
            return
        top.awaits_value = False
        if top.key in facts.coordinate_keys:
            words = re.compile(rb"[^\s,\[\]()]+").finditer(self._data, *token.span(kind))
            top.numbers += (word.span() for word in words)
        elif top.key in facts.label_keys and token[kind] and token["bare"] != b"null":
            top.labels.setdefault(top.key, token.span(kind))

    def _end_list(self, top: _Object) -> None:
        if top.numbers:
            top.lists.append((self._facts.coordinate_keys[top.key], top.numbers))
            top.numbers = []

    def _close(self, end: int) -> None:
        self._end_list(top := self._open.pop())
        label = next((top.labels[k] for k in self._facts.label_keys if k in top.labels), None)
        for length, places in top.lists:
            words = [self._data[slice(*place)] for place in places]
            if len(words) == length and all(re.fullmatch(_NUMBER, word) for word in words):
                values = tuple(map(float, words))
                self.elements.append(Element(top.start, end, values, places, label))
            else:
                self.faults.append(Fault(top.start, end, "malformed", f"expected {length} numbers"))
        if top.lists and not label and not all(re.fullmatch(rb"[\w -]+", k) for k in top.keys):
            self.faults.append(Fault(top.start, end, "malformed", "a key may be a garbled label"))
        is_wrapper = self.elements and self.elements[-1].start > top.start
        is_value = self._open and not self._open[-1].depth
        if not top.lists and not is_wrapper and not is_value:
            self.faults.append(Fault(top.start, end, "malformed", "the object holds no box"))

    def _check_whole(self, start: int) -> None:
        """Say where the answer stops being JSON, one value or one a line, though no box is lost."""
        text = self._data[start:].decode()
        fenced = _FENCED.fullmatch(text)
        assert fenced
        at, end = fenced.span(fenced.lastindex or 0)
        text, decoder, values = text[:end].rstrip(), json.JSONDecoder(), []
        try:
            while found := re.compile(r"\S").search(text, at):
                value, at = decoder.raw_decode(text, found.start())
                values.append(value)
        except (ValueError, RecursionError) as error:
            if self.elements or "[" in text:
                at = getattr(error, "pos", at)
                offset = start + len(text[:at].encode())
                kind = "truncated" if at == len(text) and not fenced[1] else "malformed"
                stop = offset + len(text[at : at + 12].encode())
                self.faults.append(Fault(offset, stop, kind, "it is not JSON from here on"))
            return
        if values == [[]]:
            at = self._data.index(b"]", start)
            self.elements.append(Element(at, at + 1, places=[(at, at + 1)]))
        elif any(not isinstance(item, dict) for v in values if isinstance(v, list) for item in v):
            self.faults.append(Fault(start, len(self._data), "malformed", "expected objects"))
