"""ECMA-262 patterns and the standard formats, as Python patterns of the whole string."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import NamedTuple

from constrained.errors import GrammarError
from constrained.grammar.charset import CharSet, category, unicode_property
from constrained.grammar.terminal import compile_regex

_TOKEN = re.compile(
    r"\\[pP]\{[^}]*\}|\\u\{\w+\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\c[A-Za-z]|\\.|\(\?<(?=\w)"
    r"|\[\^?\]?|.",
    re.DOTALL,
)
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"


class Pattern(NamedTuple):
    """Validators differ on a pattern, as on whether \\w takes é. Python's own differs from ECMA's.

    All of them agree that `narrow` matches, and that whatever `wide` leaves out does not.
    """

    narrow: str
    wide: str

    def matches(self, text: str, *, surely: bool) -> bool:
        return bool(re.fullmatch(self.narrow if surely else self.wide, text))


@lru_cache(maxsize=4096)
def ecma_pattern(source: str) -> Pattern:
    pattern = Pattern(_translated(source, is_wide=False), _translated(source, is_wide=True))
    compile_regex(pattern.narrow, True)
    return pattern


def _translated(source: str, *, is_wide: bool) -> str:
    flags = re.match(r"\(\?([ims]+)\)", source)
    branches, depth, is_negated = [list[str]()], 0, None  # None outside a class
    for token in _TOKEN.findall(source, flags.end() if flags else 0):
        if token.startswith("\\"):
            token = _escape(token, is_wide, is_negated)
        elif is_negated is not None:
            is_negated = None if token.endswith("]") else is_negated
            token = re.sub(r"([\[&~|(?<$])", r"\\\1", token)
        elif token in ("[]", "[^]"):
            token = "(?s:.)" if "^" in token else CharSet(()).pattern()
        elif token.startswith("["):
            is_negated = "^" in token
        elif token == "|" and not depth:
            branches.append([])
            continue
        elif token == ".":
            token = "." if is_wide else r"[^\n\r\u2028\u2029]"
        else:
            depth += token.startswith("(") - (token == ")")
            token = "(?P<" if token == "(?<" else token
        branches[-1].append(token)
    whole = "|".join(_anchored(tokens, is_wide) for tokens in branches)
    return f"(?{flags[1]}:{whole})" if flags else whole


def _anchored(tokens: list[str], is_wide: bool) -> str:
    """A pattern is searched for, so what it does not anchor is free."""
    has_start = tokens[:1] == ["^"] and tokens[1:2] not in (["*"], ["?"], ["+"])
    has_end = tokens[-1:] == ["$"]
    inner = tokens[has_start : len(tokens) - has_end]
    body = "".join(r"\Z" if token == "$" and not is_wide else token for token in inner)
    return "(?s:.*)" * (not has_start) + body + ("\n?" * is_wide if has_end else "(?s:.*)")


def _escape(token: str, is_wide: bool, is_negated: bool | None) -> str:
    letter = token[1:2]
    if letter.lower() in ("d", "w", "s", "p") and (len(token) == 2) == (letter.lower() != "p"):
        is_wide ^= letter.isupper() ^ bool(is_negated)
        chars = unicode_property(token[3:-1]) if token[2:] else _shorthand(letter.lower(), is_wide)
        if not token[2:] and chars is category(f"\\{letter.lower()}", False):
            return token
        chars = ~chars if letter.isupper() else chars
        return chars.pattern() if is_negated is None else chars.ranges()
    if letter == "c" and token[2:]:
        return f"\\x{ord(token[2]) % 32:02x}"
    if letter == "u" and token[2:]:
        if token[2] == "{":
            return f"\\U{token[3:-1]:0>8}"
        high, low = int(token[2:6], 16), int(token[8:], 16)
        return f"\\U{0x10000 + (high - 0xD800 << 10) + low - 0xDC00:08x}"
    if letter == "k":
        raise GrammarError("holds a backreference, which no automaton can follow")
    return token


@cache
def _shorthand(letter: str, is_wide: bool) -> CharSet:
    python = category(f"\\{letter}", False)
    if letter != "s":
        return python if is_wide else category(f"\\{letter}", True)
    ecma = CharSet.of(_SPACES) | CharSet([(0x2000, 0x200B)])
    return python | ecma if is_wide else python - ~ecma


_LEAP = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:(?:{_YEAR})-(?:{_DAY})|(?:{_LEAP})-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_HEX = "[0-9A-Fa-f]"
_H16, _LOW32 = f"{_HEX}{{1,4}}", f"(?:{_HEX}{{1,4}}:{_HEX}{{1,4}}|{_IPV4})"
_IPV6 = "|".join(
    [f"(?:{_H16}:){{6}}{_LOW32}", f"::(?:{_H16}:){{5}}{_LOW32}"]
    + [
        f"(?:(?:{_H16}:){{0,{before}}}{_H16})?::{after}"
        for before, after in enumerate(
            [*(f"(?:{_H16}:){{{n}}}{_LOW32}" for n in range(4, -1, -1)), _H16, ""]
        )
    ]
)
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_DOMAIN = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_DOMAIN}(?:\.{_DOMAIN})*|\[{_IPV4}\])"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_VARIABLE = r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*(?:\*|:[1-9][0-9]{0,2})?"
_SIMPLE_ATOM = (
    r"[^\\^$*+?()\[\]{}|]|\\[dDwWsS.*+?()\[\]{}|^$/\\]|\[\^?(?:a-z|A-Z|0-9|\\[dws.]|[\w .])+-?\]"
)
_SIMPLE_REPEAT = r"(?:[*+?]\??|\{[0-9]{1,3},?\})?"
_SIMPLE_RUN = rf"(?:(?:{_SIMPLE_ATOM}){_SIMPLE_REPEAT}|[\^$|])"


def _uri(letters: str, *, may_be_relative: bool) -> str:
    def run(extra: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={letters}{extra}-]|%{_HEX}{{2}})"

    host = rf"(?:{run(':')}*@)?(?:\[(?:{_IPV6})\]|{run('')}*)(?::[0-9]*)?"
    tail, rest = f"(?:/{run(':@/')}*)?", rf"(?:\?{run(':@/?')}*)?(?:#{run(':@/?')}*)?"
    rooted = f"//{host}{tail}|/(?:{run(':@')}{run(':@/')}*)?"
    absolute = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{rooted}|{run(':@')}{run(':@/')}*|)"
    return f"(?:{absolute}" + f"|{rooted}|{run('@')}+{tail}|" * may_be_relative + f"){rest}"


_WIDER = r"\u00a0-\ud7ff\uf900-\ufdcf"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:(?:{_DAYS})(?:{_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "idn-hostname": r"[a-z0-9]{1,63}(?:\.[a-z0-9]{1,63})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri("", may_be_relative=False),
    "uri-reference": _uri("", may_be_relative=True),
    "iri": _uri(_WIDER, may_be_relative=False),
    "iri-reference": _uri(_WIDER, may_be_relative=True),
    "uri-template": rf"(?:[!#$&(-;=?-\[\]_a-z~]|%{_HEX}{{2}}"
    rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "regex": rf"(?:{_SIMPLE_RUN}|\((?:\?:)?{_SIMPLE_RUN}+\){_SIMPLE_REPEAT})*",
}
LONGEST = {"hostname": 253, "idn-hostname": 253}
