"""Array types and small array routines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.intp]
Array: TypeAlias = NDArray[Any]

NOTHING: Ints = np.empty(0, np.intp)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`arange(start, start + count)` for each pair, joined."""
    if not len(starts):
        return NOTHING
    ends = counts.cumsum()
    result: Ints = (starts - ends + counts).repeat(counts)
    result += np.arange(len(result))
    return result


def grouped(keys: Array, values: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, with its values in their order."""
    if len(keys):
        order = keys.argsort(kind="stable")
        keys, values = keys[order], values[order]
        starts = [0, *((keys[1:] != keys[:-1]).nonzero()[0] + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(keys)], strict=True):
            yield int(keys[start]), values[start:stop]


def distinct(values: Ints) -> Ints:
    """Sorted, each once. Several times quicker than `np.unique`, which hashes first."""
    values = np.sort(values)
    repeated = values[1:] == values[:-1]
    return np.delete(values, repeated.nonzero()[0]) if repeated.any() else values
