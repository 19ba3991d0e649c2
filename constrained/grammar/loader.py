"""Reads Lark text with Lark's own loader, and stops short of its expansion to BNF."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lark import Tree, load_grammar
from lark.exceptions import LarkError, UnexpectedInput, VisitError
from lark.grammar import Symbol
from lark.lexer import Pattern, PatternStr

from constrained.errors import GrammarError, point_at
from constrained.grammar.json_schema.compiler import JsonSchema
from constrained.grammar.rules import Alt, Expression, Repeat, Seq
from constrained.grammar.terminal import Terminal, compile_regex

MAX_TEXT = 2_000_000  # characters of grammar
MAX_PATTERN_PARTS = 50_000  # of all terminals, with the terminals inside them written out
MAX_TEMPLATE_NAME = 2_000  # a template that uses itself with ever longer arguments ends here
MAX_RULES = 50_000

_lark: Any = load_grammar
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


class _Builder(load_grammar.GrammarBuilder):
    """Sizes the terminals as they come: Lark takes for ever on one that doubles at each step."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: Counter[str] = Counter()
        self._users: dict[str, list[str]] = {}
        self._total = 0

    def _unpack_definition(self, tree: Any, mangle: Any) -> Any:
        found = name, is_terminal, body, *_ = _lark.GrammarBuilder._unpack_definition(
            self, tree, mangle
        )
        growing = [(name, 1)] if is_terminal else []
        for inner in body.scan_values(lambda v: isinstance(v, Symbol)) if is_terminal else ():
            self._users.setdefault(inner.name, []).append(name)
            growing.append((name, self._sizes[inner.name]))
        while growing:
            grown, extra = growing.pop()
            self._sizes[grown] += extra
            self._total += extra
            if self._total > MAX_PATTERN_PARTS:
                raise GrammarError(
                    f"the terminal {name} holds itself, or the terminals hold over "
                    f"{MAX_PATTERN_PARTS:,} parts when written out"
                )
            growing += ((user, extra) for user in self._users.get(grown, ()) if extra)
        return found


def _cause(error: BaseException) -> str:
    if isinstance(error, VisitError):
        error = error.orig_exc
    return str(error).partition("\n")[0] or "a range must be of two single characters"


class Definitions:
    """The rules that `start` reaches, their terminals and schemas, and the ignored terminals."""

    ignores_at_start = True

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEXT:
            raise GrammarError(f"the grammar is longer than the limit of {MAX_TEXT:,} characters")
        self._text = text
        self.bodies: dict[str, Expression] = {}
        self.terminals: dict[str, Terminal] = {}
        self.schemas: dict[str, JsonSchema] = {}
        self.ignored: dict[str, Terminal] = {}


class StockDefinitions(Definitions):
    def __init__(self, text: str, start: str, path: str | None) -> None:
        super().__init__(text)
        try:
            self._load(start, path)
        except (LarkError, OSError, ValueError, OverflowError, re.error, AssertionError) as error:
            raise self._translate(error) from None

    def _load(self, start: str, path: str | None) -> None:
        builder = _Builder()
        builder.load_grammar(self._text, path or "<string>")
        loaded = builder.build()
        self._rules = {str(name): (params, tree) for name, params, tree, _ in loaded.rule_defs}
        if start not in self._rules:
            raise GrammarError(f"the grammar has no rule {start!r} to start from")
        named = self._compile_terminals(loaded.term_defs)
        self._patterns = {str(terminal.name): terminal.pattern for terminal in named}
        # Unlike in Lark, a literal never takes a named terminal's name: a name can be a role.
        self._names: dict[Pattern, str] = {}
        for name in loaded.ignore:
            self.ignored[f"%ignore {name}"] = self._terminal(name, is_ignored=True)
        self._waiting: dict[str, tuple[str, tuple[str, ...]]] = {}
        self._use(start, ())
        while self._waiting:
            name, (rule, arguments) = self._waiting.popitem()
            params, tree = self._rules[rule]
            self.bodies[name] = self._convert(tree, dict(zip(params, arguments, strict=True)))

    def _compile_terminals(self, definitions: list[Any]) -> list[Any]:
        try:
            return list(_lark.Grammar([], definitions, []).compile([], "*")[0])
        except (LarkError, re.error, AssertionError) as error:
            if len(definitions) > 1:  # Lark does not say which one it was
                for definition in definitions:
                    self._compile_terminals([definition])
            name = str(definitions[0][0])
            raise self._error(name, f"the terminal {name} is not valid: {_cause(error)}") from None

    def _use(self, symbol: str, arguments: tuple[str, ...]) -> str:
        """Note that a symbol is used, and return its name."""
        if symbol not in self._rules:
            if symbol not in self.terminals:
                self.terminals[symbol] = self._terminal(symbol, is_ignored=False)
            return symbol
        name = f"{symbol}{{{','.join(arguments)}}}" if arguments else symbol
        if name not in self.bodies:
            params, tree = self._rules[symbol]
            if tree is None:
                raise self._error(symbol, f"the rule {symbol} is only declared")
            if len(params) != len(arguments):
                raise self._error(symbol, f"the template {symbol} takes {len(params)} arguments")
            if len(name) > MAX_TEMPLATE_NAME or len(self.bodies) > MAX_RULES:
                raise self._error(symbol, f"{symbol} expands without end, or to too many rules")
            self.bodies[name] = Alt(())
            self._waiting[name] = symbol, arguments
        return name

    def _convert(self, tree: Any, bound: Mapping[str, str]) -> Expression:
        children = tree.children
        if tree.data in ("expansions", "expansion"):
            items = tuple(self._convert(child, bound) for child in children)
            if len(items) == 1:
                return items[0]
            return Alt(items) if tree.data == "expansions" else Seq(items)
        if tree.data == "alias":
            return self._convert(children[0], bound)
        if tree.data == "maybe":
            return Repeat(self._convert(children[0], bound), 0, 1)
        if tree.data == "expr":
            item, operator, *counts = children
            least, most = _COUNTS.get(operator) or (int(counts[0]), int(counts[-1]))
            if least < 0 or (most is not None and most < least):
                message = f"the repeat ~{'..'.join(counts)} counts backwards"
                raise GrammarError(point_at(self._text, operator.start_pos, message))
            return Repeat(self._convert(item, bound), least, most)
        name = self._symbol(tree, bound)
        if name in self.bodies or self._use(name, ()) in self.bodies:
            return name
        terminal = self.terminals[name]
        return Repeat(name, 0, 1) if terminal.pattern and terminal.regex.can_be_empty else name

    def _symbol(self, value: Any, bound: Mapping[str, str]) -> str:
        if not isinstance(value, Tree):
            return bound.get(value.name, str(value.name))
        if value.data == "value":
            return self._symbol(value.children[0], bound)
        if value.data == "template_usage":
            template, *arguments = (self._symbol(child, bound) for child in value.children)
            return self._use(template, tuple(arguments))
        try:
            pattern: Pattern = _lark.PrepareLiterals().transform(value).children[0]
        except LarkError as error:
            raise self._error(str(value.children[0]), _cause(error)) from None
        name = self._names.setdefault(pattern, pattern.raw or f"/{pattern.value}/")
        self._patterns[name] = pattern
        return name

    def _terminal(self, name: str, *, is_ignored: bool) -> Terminal:
        pattern = self._patterns.get(name)
        if pattern is None:
            message = f"the terminal {name} is only declared: it needs a post-lexer to make it"
            raise self._error(name, message)
        is_literal = isinstance(pattern, PatternStr)
        if is_literal and not pattern.flags:
            pattern.value.encode()  # refuses a lone surrogate
            return Terminal(words=(pattern.value,), is_literal=True, is_ignored=is_ignored)
        source = pattern.value if not is_literal else re.escape(pattern.value)
        for flag in sorted(pattern.flags):  # sorted, so that a fingerprint is the same in every run
            source = f"(?{flag}:{source})"
        try:
            compile_regex(source, False)
        except GrammarError as error:
            spelling = (pattern.raw or name) if name.startswith("__") else name
            raise self._error(spelling, f"the terminal {spelling} {error}") from None
        return Terminal(source, is_literal=is_literal, is_ignored=is_ignored)

    def _error(self, spelling: str, message: str, *, last: bool = False) -> GrammarError:
        """An error that points at a name's definition, or else at its first use."""
        name = rf"(?<!\w){re.escape(spelling)}(?!\w)"
        skipped = r'|"(?:\\.|[^"\\\n])*"|//.*|/(?:\\.|[^/\\\n])+/|#.*'
        places = [m for m in re.finditer(f"({name}){skipped}", self._text) if m[1]]
        defining = re.compile(r"[.\d-]*[ \t]*:")
        places = [m for m in places if defining.match(self._text, m.end())] or places
        if places:
            message = point_at(self._text, places[-1 if last else 0].start(), message)
        return GrammarError(message)

    def _translate(self, error: BaseException) -> GrammarError:
        message = _cause(error)
        if isinstance(error, OSError):
            module = str(error.filename).removesuffix(".lark").rpartition("/")[2]
            return self._error(module, f"cannot import {error.filename}: {error.strerror}")
        fault = error if isinstance(error, UnexpectedInput) else error.__context__
        if isinstance(fault, UnexpectedInput):
            cause = "Unexpected input" if fault is error else re.split(",? at line", message)[0]
            if fault is error and getattr(fault, "token", "").startswith(("\n", "\r")):
                cause = "The line ends too soon, perhaps inside a bracket"
            if self._is_here(fault, str(error)):
                offset = min(fault.pos_in_stream or 0, len(self._text))
                return GrammarError(point_at(self._text, offset, cause))
            return GrammarError(f"in an imported grammar: {error}")
        if named := re.search(r"'(\w+)'|defined: (\w+)|\((\w+)\)$|regexp in .*?(\w+)", message):
            name = next(group for group in named.groups() if group)
            return self._error(name, message, last="more than once" in message)
        return GrammarError(message)

    def _is_here(self, fault: UnexpectedInput, report: str) -> bool:
        """Whether the excerpt in Lark's report comes from this text and not from an import."""
        return "^" not in report or fault.get_context(self._text) in report
