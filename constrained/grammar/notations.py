"""Other notations, translated to Lark's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import lark

from constrained.errors import GrammarError, check_unicode, point_at
from constrained.grammar.rules import Expression, Repeat
from constrained.grammar.terminal import Terminal, compile_regex

_GBNF = r"""
start: rule*
rule: RULE choice
choice: sequence ("|" sequence)*
sequence: item*
?item: NAME | STRING | CLASS | ANY | TOKEN | "(" choice ")" | item COUNT -> repeat

RULE.2: /[\w-]+\s*::=/
NAME: /[\w-]+/
STRING: /"(\\.|[^"\\])*"/
CLASS: /\[(\\.|[^\]\\])*\]/
ANY: "."
TOKEN: /!?<[^<>\s]+>/
COUNT: /[*+?]|\{ *[0-9]+ *(, *[0-9]* *)?\}/
%ignore /\s+|#[^\n]*/
"""
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {c: c for c in "\\\"[]-^/'"}
_LONG_REPEAT = re.compile(r"\((?:\?:)?(.*\{\d+,\d+\}.*)\)\{(\d+),(\d\d+)\}", re.DOTALL)
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def _regex_literal(pattern: str) -> str:
    """Lark reads some escapes itself, so each odd character gets one that yields just that."""
    return "/" + re.sub(r"[^ -~]|[\\/\"']", _lark_escape, pattern) + "/"


def _lark_escape(match: re.Match[str]) -> str:
    return f"\\U{ord(match[0]):08x}"


def regex_as_lark(pattern: str) -> str:
    """A lookahead to the end of the text makes Lark's `re.match` act as `re.fullmatch`."""
    flags, body = "", pattern
    while lead := re.match(r"\(\?([a-zA-Z]+)\)", body):
        flags, body = flags + lead[1], body[lead.end() :]
    body += "\n" * ("x" in flags)  # ends a closing comment
    whole = _regex_literal(rf"(?=(?{flags}:{body})\Z)(?s:.+)")
    return f"start: MATCH{'?' * bool(re.fullmatch(pattern, ''))}\nMATCH: {whole}\n"


def regex_rules(pattern: str) -> tuple[dict[str, Expression], dict[str, Terminal]]:
    """One terminal or, for a long repeat of a group, a rule that repeats one.

    In a terminal, each count of `(\\w{1,20} ?){1,100}` would need new walks of the vocabulary.
    """
    check_unicode("the pattern", pattern)
    regex = Terminal(pattern, is_whole=True).regex
    body: Expression = Repeat("MATCH", 0, 1) if re.fullmatch(pattern, "") else "MATCH"
    found = _LONG_REPEAT.fullmatch(pattern)
    if found and not regex.lengths and not regex.looks_ahead and not regex.memory.depth:
        with suppress(GrammarError):  # such as for `(a)|(b){99}`, whose start is no pattern
            if not compile_regex(found[1], True).can_be_empty:
                pattern, body = found[1], Repeat("MATCH", int(found[2]), int(found[3]))
    return {"start": body}, {"MATCH": Terminal(pattern, is_whole=True)}


@cache
def _gbnf_parser() -> lark.Lark:
    return lark.Lark(_GBNF, parser="lalr")


def gbnf_as_lark(text: str, start: str) -> str:
    try:
        return _Translation(text, _gbnf_parser().parse(text).children, start).lark
    except lark.UnexpectedInput as error:
        is_end = getattr(getattr(error, "token", None), "type", "") == "$END"
        offset = len(text.rstrip()) if is_end else error.pos_in_stream or 0
        raise GrammarError(point_at(text, offset, "this is not GBNF")) from None
    except RecursionError:
        raise GrammarError("the grammar nests its groups too deeply") from None


class _Translation:
    def __init__(self, text: str, rules: list[Any], start: str) -> None:
        self._text = text
        # As in llama.cpp, a rule's last definition counts.
        bodies = {rule.children[0][:-3].rstrip(): rule.children[1] for rule in rules}
        if start not in bodies:
            raise GrammarError(f"the grammar has no rule {start!r} to start from")
        self._names: dict[str, str] = {}
        taken = {"start"}
        for number, name in enumerate(bodies):
            plain = re.sub("[^a-z0-9]", "_", name.lower())
            while plain in taken or not plain[0].isalpha():
                plain = f"r{number}_{plain}"
            taken.add(plain)
            self._names[name] = "start" if name == start else plain
        self.lark = "".join(f"{self._names[n]}: {self._write(b)}\n" for n, b in bodies.items())

    def _write(self, node: Any) -> str:
        if isinstance(node, lark.Token):
            return self._write_token(node)
        if node.data == "repeat":
            return self._write_repeat(*node.children)
        parts = [self._write(child) for child in node.children]
        return f"({' | '.join(parts)})" if node.data == "choice" else " ".join(parts)

    def _write_token(self, token: lark.Token) -> str:
        if token.type == "NAME":
            if token not in self._names:
                raise self._error(token, f"the rule {token} is not defined")
            return self._names[token]
        if token.type == "TOKEN":
            return str(token)
        if token.type != "STRING":
            return _regex_literal(self._class(token))
        text = "".join(character for character, _ in self._characters(token, token[1:-1]))
        if "\\" in text:  # Lark's strings would read two backslashes as one
            return _regex_literal(re.escape(text))
        return text and '"' + re.sub(r"[^ -~]|[\"']", _lark_escape, text) + '"'

    def _write_repeat(self, item: Any, count: lark.Token) -> str:
        bounds = [int(n) if n.strip() else None for n in re.findall(r"[{,]([ \d]*)", count)]
        least, most = _COUNTS.get(count) or (bounds[0] or 0, bounds[-1])
        if most is not None and most < least:
            raise self._error(count, f"the repeat {count} counts backwards")
        if isinstance(item, lark.Token) and item.type in ("CLASS", "ANY") and most != 0:
            # One terminal for a whole run is far quicker than one for each character.
            run = f"{self._class(item)}{{{max(least, 1)},{most or ''}}}"
            return _regex_literal(run) + "?" * (not least)
        inner = f"({self._write(item)})"
        if most is None:
            return f"{inner}~{least} {inner}*" if least > 1 else inner + "*+"[least]
        return f"{inner}~{least}..{most}"

    def _class(self, token: lark.Token) -> str:
        if token.type == "ANY":
            return "(?s:.)"
        is_negated = token.startswith("[^")
        characters, spans = list(self._characters(token, token[1 + is_negated : -1])), []
        while characters:
            is_range = len(characters) > 2 and characters[1] == ("-", False)
            (low, _), (high, _) = characters[0], characters[2 * is_range]
            if high < low:
                raise self._error(token, f"the range {low}-{high} runs backwards")
            spans.append(re.escape(low) + f"-{re.escape(high)}" * is_range)
            del characters[: 1 + 2 * is_range]
        if not spans:
            raise self._error(token, "this class is empty")
        return f"[{'^' * is_negated}{''.join(spans)}]"

    def _characters(self, token: lark.Token, text: str) -> Iterator[tuple[str, bool]]:
        """Each character, and whether it was escaped."""
        for written in _CHARACTER.findall(text):
            if len(written) == 1:
                yield written, False
            elif len(written) > 2 and (code := int(written[2:], 16)) < 0x110000:
                yield chr(code), True
            elif written[1:] in _ESCAPES:
                yield _ESCAPES[written[1]], True
            else:
                raise self._error(token, f"{written} is not an escape")

    def _error(self, token: lark.Token, message: str) -> GrammarError:
        return GrammarError(point_at(self._text, token.start_pos or 0, message))
