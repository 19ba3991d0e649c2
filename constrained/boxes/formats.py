"""A box format: one grammar file whose terminals name the parts, with a few facts in comments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from os import PathLike
from pathlib import Path

import orjson

from constrained.automaton.guard import Parts, number
from constrained.errors import GrammarError, InputError, point_at
from constrained.files import read_text
from constrained.grammar.grammar import Grammar
from constrained.grammar.rules import Dot, symbols
from constrained.grammar.scanner import BUILDING, FREE

LABEL, REF, OPEN, CLOSE, ABSENT = "LABEL", "REF", "OPEN", "CLOSE", "ABSENT"
CORNERS = "X1", "Y1", "X2", "Y2"
POINT = "X", "Y"  # for a format whose points do not start like its boxes
KINDS = "box", "point", "absent"
TASKS = "categories", "phrase", "matches", "all", "text", "find_text", "region", "point"
MAX_COORDINATES = 20_000

_PACKAGE = Path(__file__).parent.parent
# The wheel holds the grammars inside the package, and a checkout beside it.
GRAMMARS = (
    _PACKAGE / "grammars" if (_PACKAGE / "grammars").is_dir() else _PACKAGE.parent / "grammars"
)

_FACT = re.compile(r"^[ \t]*//[ \t]*@(\S+)[ \t]*(.*?)[ \t]*$", re.MULTILINE)
_FACTS = {"scale", "offset", "escape", "end", "block_end", "model", "join"}
_FACTS |= {f"prompt.{task}" for task in TASKS}
_ABOVE = {"X2": "X1", "Y2": "Y1"}
_BLOCK_KINDS = (
    ("point", frozenset({"X1", "Y1", *POINT})),
    ("box", frozenset(_ABOVE)),
    ("absent", frozenset({ABSENT})),
    ("label", frozenset({REF, LABEL})),
)


class Format:
    """See docs/box-formats.md for the names and the facts."""

    def __init__(self, text: str, path: str) -> None:
        self.name, self._source = Path(path).stem, (text, path)
        self._read_facts(text)
        self.grammar = Grammar(text, path=path).without_rules(())
        used = self.grammar.rules.terminals
        if missing := [name for name in (*CORNERS, LABEL) if name not in used]:
            raise GrammarError(f"a box format needs the terminal {missing[0]}")
        if "box" not in self.grammar.bodies or not self.grammar.rules.is_inlined:
            raise GrammarError("a box format needs a rule named box, and no recursive rule")
        self.kinds = tuple(kind for kind in KINDS if kind in self.grammar.bodies)
        in_box = list(self._terminals_of("box"))
        self.order = tuple(dict.fromkeys(name for name in in_box if name in CORNERS))
        if len(self.order) < 4 or any(
            self.order.index(low) > self.order.index(high)
            for low, high in (CORNERS[::2], CORNERS[1::2])
        ):
            raise GrammarError("the rule box needs X1 before X2, and Y1 before Y2")
        if "point" in self.kinds and (CLOSE not in used or self.order[1] in ("X2", "Y2")):
            raise GrammarError("a format with points needs CLOSE, and both near corners first")
        self.label_in_element = LABEL in in_box
        last = [name for name in in_box if name in (*CORNERS, LABEL)][-1]
        self.last_part = CLOSE if CLOSE in used else last
        self.ref_part = None if self.label_in_element else REF if REF in used else LABEL
        self.open_part = OPEN if OPEN in used else self.order[0]
        numbers = frozenset(used & {*CORNERS, *POINT})
        names = numbers | (used & {LABEL, REF, OPEN, CLOSE, ABSENT})
        firm = numbers | (used & {CLOSE, ABSENT})
        self.parts = Parts(names, numbers, firm, _ABOVE, _BLOCK_KINDS, self._block_ends)
        self.top = {name: self._highest(name) for name in CORNERS}

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        return _load, self._source

    def _read_facts(self, text: str) -> None:
        facts: dict[str, list[str]] = {}
        for match in _FACT.finditer(text):
            key, value = match[1].lower(), match[2]
            try:
                if key not in _FACTS:
                    raise ValueError(f"the facts are {', '.join(sorted(_FACTS))}")
                value = orjson.loads(value) if value.startswith('"') else value
                if key == "offset" or (key == "scale" and (value := value.lower()) != "pixels"):
                    if not (0 <= float(value) < 1 if key == "offset" else 0 < float(value) < 1e9):
                        raise ValueError(f"{value} is out of range")
                if key == "escape" and value.lower() != "json":
                    raise ValueError("the only escape is json")
            except ValueError as error:
                raise GrammarError(point_at(text, match.start(1), f"bad fact: {error}")) from None
            facts.setdefault(key, []).append(value)
        if "scale" not in facts:
            raise GrammarError("a box format needs a line such as `// @scale 1000`")
        self.scale = None if facts["scale"][-1] == "pixels" else float(facts["scale"][-1])
        self.offset = float(facts.get("offset", ["0"])[-1])
        self.ends, self.models = facts.get("end", []), facts.get("model", [])
        self.join = facts.get("join", [None])[-1]
        self._block_ends = tuple(facts.get("block_end", ()))
        self.prompts = {t: facts[f"prompt.{t}"][-1] for t in TASKS if f"prompt.{t}" in facts}
        self._escapes = "escape" in facts

    def _terminals_of(self, symbol: str) -> Iterator[str]:
        if symbol not in self.grammar.bodies:
            yield symbol
            return
        for inner in symbols(self.grammar.bodies[symbol]):
            yield from self._terminals_of(inner)

    def _highest(self, name: str) -> int:
        with BUILDING:
            values, stack = [], [(b"", self.grammar.terminals[name].begin(FREE))]
            while stack:
                text, state = stack.pop()
                if state.ends and re.search(rb"\d", text):
                    values.append(number(text))
                elif state.ends:
                    raise GrammarError(f"the terminal {name} matches {text!r}, which has no digit")
                if len(values) > MAX_COORDINATES or len(text) > 64:
                    raise GrammarError(f"the terminal {name} has over {MAX_COORDINATES:,} values")
                stack += ((text + bytes([byte]), target) for byte, target in state.moves.items())
        return max(values)

    @cached_property
    def resume_dots(self) -> list[Dot]:
        """Where reading picks up after a fault."""
        openers = {self.ref_part, self.open_part}
        return [dot for dot in self.grammar.rules.dots if not openers.isdisjoint(dot.terminals)]

    def pattern(self, name: str) -> str:
        terminal = self.grammar.terminals[name]
        return terminal.pattern or re.escape(terminal.words[0])

    def write_label(self, label: object) -> str:
        """A label as it stands in an answer."""
        if not isinstance(label, str) or not label:
            raise InputError(f"a label must be a string that is not empty, not {label!r}")
        if re.search("[\ud800-\udfff]", label):
            raise InputError(f"the label {label!r} is not valid Unicode")
        text = orjson.dumps(label).decode()[1:-1] if self._escapes else label
        match = re.match(self.pattern(LABEL), text)
        if (end := match.end() if match else 0) < len(text):
            raise InputError(
                f"the label {label!r} holds a tag or a separator of the {self.name} format, "
                f"at {text[end : end + 12]!r}"
            )
        return text

    def read_label(self, data: bytes) -> str:
        try:
            label: str = orjson.loads(b'"' + data + b'"') if self._escapes else data.decode()
        except orjson.JSONDecodeError:  # half of a surrogate pair: keep it as it was written
            return data.decode()
        return label

    def prompt(self, task: str, labels: list[str] | None) -> str:
        if task not in self.prompts:
            tasks = ", ".join(self.prompts) or "none, so pass a prompt"
            raise InputError(f"the {self.name} format has no task {task!r}; its tasks: {tasks}")
        template = self.prompts[task]
        if "{}" in template and not labels:
            raise InputError(f"the task {task!r} needs labels or a phrase")
        return template.replace("{}", self.join.join(labels or ()))


@cache
def _built_in() -> dict[str, Path]:
    return {p.stem: p for p in sorted(GRAMMARS.glob("*.lark")) if "@scale" in read_text(p)}


@cache
def _load_built_in(name: str) -> Format:
    return _load(read_text(_built_in()[name]), str(_built_in()[name]))


@lru_cache(maxsize=64)
def _load(text: str, path: str) -> Format:
    try:
        return Format(text, path)
    except GrammarError as error:
        raise GrammarError(f"{path}: {error}") from None


def load_format(source: str | PathLike[str] | Format) -> Format:
    """A format by its name or its path."""
    if isinstance(source, Format):
        return source
    if isinstance(source, str) and source in _built_in():
        return _load_built_in(source)
    if not Path(source).is_file():
        raise InputError(f"{source} is neither a file nor a format: {', '.join(_built_in())}")
    return _load(read_text(source), str(source))


def format_for_model(model_type: str) -> str | None:
    """The name of the format whose file says `@model` with this type."""
    for name, path in _built_in().items():
        if ("model", model_type) in _FACT.findall(read_text(path)):
            return name
    return None
