"""Answers "what comes after these tokens?" from whichever cached row shares the most with them.

Callers never handle rows. Beams that change places, drafts that are taken back and prompts that
are shared all come down to the longest common prefix. Nothing here touches a tensor's values.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from constrained.arrays import Array
from constrained.errors import whole_number
from constrained.models.model import Feed, Model, Prompt, PromptLike

WORTH_SHARING = 16  # prompt tokens, for which a query waits a pass while another reads them
RETRY_PASSES = 256  # after which a batch that was halved for memory is doubled again

Key = tuple[str, tuple[int, ...]]  # the prompt's family, and all tokens


@dataclass(eq=False)
class Query:
    """Asks for the logits after each of the last `keep` prefixes, then for a block's if `draft`."""

    prompt: Prompt
    tokens: Sequence[int] = ()
    keep: int = 1
    draft: bool = False
    logits: Array | None = None
    error: Exception | None = None
    ids: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.ids = self.prompt.ids + tuple(self.tokens)

    @property
    def is_open(self) -> bool:
        return self.logits is None and self.error is None


@dataclass(eq=False)
class _Row:
    handle: Any
    key: Key


class PrefixCache:
    """A model with its cache. A pass reads at most `chunk` tokens of prompts."""

    def __init__(self, model: Model, *, chunk: int = 512) -> None:
        whole_number("chunk", chunk, 1)
        self.model, self._chunk = model, chunk
        self._most, self._most_since = sys.maxsize, 0  # queries that fit in memory; since a pass
        self.clear()
        self.passes = self.tokens_read = self.rows_of_logits = 0

    def clear(self) -> None:
        """Drop all rows, and the memory that they held."""
        self._rows: list[_Row] = []
        self._cache = self.model.new_cache()

    def next_logits(self, prompt: PromptLike, prefixes: Iterable[Sequence[int]]) -> Array:
        """One row of logits for each prefix of an answer."""
        encoded = self.model.encode(prompt)
        queries = [Query(encoded, prefix) for prefix in prefixes]
        while any(query.is_open for query in queries):
            self.advance(queries)
        for query in queries:
            if query.error:
                raise query.error
        return np.concatenate([query.logits for query in queries if query.logits is not None])

    def advance(self, queries: Sequence[Query]) -> None:
        """Work on the open queries for one pass. Rows that no query needs are dropped.

        Short of memory it serves fewer at a time. A query fails only if it does not fit alone.
        """
        if self._most < sys.maxsize and self.passes > self._most_since + RETRY_PASSES:
            self._most, self._most_since = 2 * self._most, self.passes
        if len(queries) > self._most:
            waiting = [query for query in queries if query.is_open]
            queries = sorted(waiting, key=lambda query: len(query.prompt.ids))[: self._most]
        try:
            return self._advance(queries)
        except BaseException as error:
            self.clear()  # a row may be half written
            if not _is_out_of_memory(error):
                raise
            failure = _without_frames(error)
        if len(queries) == 1:
            queries[0].error, self._most = failure, sys.maxsize
        else:
            self._most, self._most_since = max(len(queries) // 2, 1), self.passes

    def _advance(self, queries: Sequence[Query]) -> None:
        rows = self._assign([query for query in queries if not query.error])
        self._cache.reserve(len(queries), max([len(query.ids) for query in queries], default=0))
        feeds: dict[Query, Feed] = {}
        begun: set[Key] = set()
        room = self._chunk
        for query in filter(lambda query: query.is_open, queries):
            row, prompt = rows.get(query), query.prompt
            have = len(row.key[1]) if row else 0
            if (unread := min(len(prompt.ids) - 1, _reusable(query)) - have) > 0:
                start = prompt.family, query.ids[: have + min(unread, WORTH_SHARING)]
                if room <= 0 or start in begun:
                    continue
                begun.add(start)
            if not row:
                if not (row := self._add(query)):
                    continue
                rows[query], have = row, len(row.key[1])
                room, unread = max(room - have, 1), unread - have
            if unread > room:
                feeds[query] = Feed(row.handle, query.ids[have : have + room], 0)
            else:
                feeds[query] = Feed(row.handle, query.ids[have:], query.keep, query.draft)
            room -= max(unread, 0)
        if feeds:
            self._run(feeds, rows)

    def _add(self, query: Query) -> _Row | None:
        try:
            row = _Row(self._cache.add(query.prompt), (query.prompt.family, ()))
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            query.error = error
            return None
        self.tokens_read += query.prompt.fixed
        self._rows.append(row)
        self._cut(row, query, min(query.prompt.fixed, _reusable(query)))
        return row

    def _cut(self, row: _Row, query: Query, length: int) -> None:
        self._cache.cut(row.handle, length)
        row.key = query.prompt.family, query.ids[:length]

    def _assign(self, queries: Sequence[Query]) -> dict[Query, _Row]:
        """Give each query that can use a row one of its own, cut to what they share."""
        self._rows.sort(key=lambda row: row.key)
        keys = [row.key for row in self._rows]
        claims: dict[int, list[tuple[int, Query]]] = {}
        for query in queries:
            family = query.prompt.family
            wanted = query.ids[: _reusable(query)] if query.is_open else query.ids
            at = bisect_left(keys, (family, wanted))  # the best match is a neighbour in this order
            near = [i for i in (at, at - 1) if 0 <= i < len(keys) and keys[i][0] == family]
            length, best = max(((_shared(keys[i][1], wanted), i) for i in near), default=(0, 0))
            if length:
                while best in claims and keys[best + 1 : best + 2] == [keys[best]]:
                    best += 1  # an equal row saves a copy
                claims.setdefault(best, []).append((length, query))
        for i, row in enumerate(self._rows):
            if i not in claims:
                self._cache.drop(row.handle)
        rows = {}
        for i, ((length, query), *others) in claims.items():
            source = rows[query] = self._rows[i]
            for shared, other in others:
                key = other.prompt.family, other.ids[:shared]
                rows[other] = _Row(self._cache.fork(source.handle, shared), key)
            self._cut(source, query, length)
        self._rows = list(rows.values())
        return rows

    def _run(self, feeds: dict[Query, Feed], rows: dict[Query, _Row]) -> None:
        try:
            logits: Array | None = self._cache.forward(list(feeds.values()))
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            if len(feeds) == 1:
                next(iter(feeds)).error = error
                return
            logits = None  # retry outside this block, whose traceback holds the failed tensors
        if logits is None:
            for query, feed in feeds.items():  # one at a time, so that a bad query fails alone
                self._run({query: feed}, rows)
            return
        self.passes += 1
        self.rows_of_logits += len(logits)
        start, width = 0, self.model.blocks.width if self.model.blocks else 0
        for query, feed in feeds.items():
            family, held = rows[query].key
            rows[query].key = family, query.ids[: len(held) + len(feed.tokens)]
            self.tokens_read += len(feed.tokens)
            if count := feed.keep + width * feed.draft:
                query.logits, start = logits[start : start + count], start + count


def _is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower() if isinstance(error, RuntimeError) else ""
    is_named = "memoryerror" in type(error).__name__.lower()
    return is_named or "out of memory" in said or "can't allocate memory" in said


def _without_frames(error: BaseException) -> Exception:
    """A traceback holds the tensors of the pass that failed."""
    assert isinstance(error, Exception)
    error.__context__ = None
    return error.with_traceback(None)


def _reusable(query: Query) -> int:
    """Logits come only from tokens that are fed, and a draft needs the last one at hand."""
    return max(len(query.ids) - max(query.keep, 1), 0)


def _shared(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle)
    return low
