"""Which bytes leave a scanner's state as it is. A walk need not enter a subtree of only those.

Bytes are sorted into 63 kinds, so that a set of them is one integer.
"""

from __future__ import annotations

import string

import numpy as np

from constrained.grammar.patterns import FREE
from constrained.grammar.scanner import Scanner

_PUNCTUATION = " " + string.punctuation.translate(dict.fromkeys(b"^`~"))
_KINDS = [
    *(text.encode() for text in (*string.ascii_lowercase, *_PUNCTUATION, "^`~")),
    string.ascii_uppercase.encode(),
    string.digits.encode(),
    bytes([*range(32), 127]),
    bytes(range(0xC2, 0xE2)),  # the first bytes of longer characters
    b"\xe2",  # line separators are among these
    bytes(range(0xE3, 0xF5)),
]
NOT_TEXT = np.uint64(1 << 63)  # a token that is not whole characters
KIND_BITS = np.array(
    [sum(1 << i for i, kind in enumerate(_KINDS) if byte in kind) for byte in range(256)], np.uint64
)
_CHARACTERS = (  # that begin with a byte
    dict.fromkeys(range(0xC2, 0xE0), 64)
    | dict.fromkeys(range(0xE0, 0xF0), 64**2)
    | dict.fromkeys(range(0xF0, 0xF5), 64**3)
    | {0xE0: 2048, 0xED: 2048, 0xF0: 3 * 64**3 // 4, 0xF4: 64**3 // 4}
)


def looping_kinds(state: Scanner) -> int:
    """Where the terminal can end, a byte counts only if nothing new can come of ending there."""
    if state not in state.fan:
        return 0
    looping = set(state.fan[state])
    for target, group in state.fan.items():
        if not target.ends_character and group[-1] in _CHARACTERS:
            count = _ways_back(target, state)
            looping.update(byte for byte in group if _CHARACTERS.get(byte) == count)
    for end in state.ends:
        looping.difference_update(() if end is FREE else end.moves)
    return sum(1 << i for i, kind in enumerate(_KINDS) if looping.issuperset(kind))


def _ways_back(state: Scanner, home: Scanner, depth: int = 3) -> int:
    if state is home or state.ends_character or not depth:
        return state is home
    return sum(len(group) * _ways_back(to, home, depth - 1) for to, group in state.fan.items())
