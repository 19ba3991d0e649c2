"""Continuous batching: requests join and leave a running batch."""

from __future__ import annotations

import codecs
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import NamedTuple

from constrained.automaton.result import Result, ResultBuilder
from constrained.engine.answer import Answer
from constrained.engine.modes import TASKS
from constrained.engine.request import Request
from constrained.engine.scheduler import Job, Scheduler
from constrained.errors import InputError
from constrained.models.model import Model

GRACE_SECONDS = 0.1  # that a step waits for a new request, so that quick ones join in order
PREPARING_THREADS = 4


class Update(NamedTuple):
    """A request's new text, in whole characters. Its last update has the `result`."""

    id: Hashable
    text: str
    result: Result | None


@dataclass(eq=False)
class _Entry:
    """A request that has not been reported as ended. It has a `job` once its `answer` is ready."""

    result: Result
    answer: Future[Answer]
    deadline: float
    job: Job | None = None
    sent: tuple[int, bytes] = 0, b""  # pieces, and the start of a character that they left open


class Engine:
    """Decodes up to `batch_size` requests at a time, and reads `chunk` prompt tokens a pass.

    A request that fails ends alone, with its `error` on its result. After Ctrl-C the next step
    goes on with every request.
    """

    def __init__(self, model: Model, *, batch_size: int = 32, chunk: int = 512) -> None:
        self.model = model
        self._scheduler = Scheduler(model, batch_size=batch_size, chunk=chunk)
        self._preparing = ThreadPoolExecutor(PREPARING_THREADS)
        self._entries: dict[Hashable, _Entry] = {}
        self._updates: dict[Hashable, Update] = {}  # not yet handed over
        self._numbers, self._was_interrupted = count(), False

    def __len__(self) -> int:
        """The requests whose results have not been handed over."""
        return len(self._entries) + sum(bool(update.result) for update in self._updates.values())

    def add(self, request: Request) -> Hashable:
        """Queue a request, at any time. Returns its id, which is a number if it had none.

        A new grammar and pictures are prepared on another thread, while the batch goes on.
        """
        id = request.id
        if id is None:
            id = next(number for number in self._numbers if number not in self._entries)
        elif id in self._entries:
            raise InputError(f"a request with the id {id!r} is still running")
        vocabulary = self.model.vocabulary
        builder = ResultBuilder(vocabulary.spelling, vocabulary.strips_space, request.tag, id)
        answer = self._preparing.submit(Answer, self.model, request, builder)
        self._entries[id] = _Entry(builder.result, answer, monotonic() + GRACE_SECONDS)
        return id

    def cancel(self, id: Hashable) -> Result:
        """Stop a request, and return what it has so far."""
        if id not in self._entries:
            raise InputError(f"no request with the id {id!r} is running")
        self._recover()
        entry = self._entries.pop(id)
        entry.answer.cancel()
        if entry.job:
            self._scheduler.remove(entry.job)
        entry.result.finish_reason = entry.result.finish_reason or "cancelled"
        return entry.result

    def step(self) -> list[Update]:
        """Run one forward pass."""
        self._advance()
        updates = self._updates
        try:
            self._updates = {}
            return list(updates.values())
        except BaseException:
            self._updates = updates
            raise

    def stream(self, requests: Iterable[Request] = ()) -> Iterator[Update]:
        """Step until all have ended. `requests` are taken only as room comes free."""
        for key in self._update_keys(requests):
            yield self._updates.pop(key)

    def run(self, requests: Iterable[Request] = ()) -> Iterator[Result]:
        """The results, as they end."""
        for key in self._update_keys(requests):
            if self._updates[key].result:
                yield self._updates.pop(key).result  # type: ignore[misc]
            else:
                del self._updates[key]

    def _update_keys(self, requests: Iterable[Request]) -> Iterator[Hashable]:
        """An update stays here until the moment at which it is handed over."""
        requests = iter(requests)
        while True:
            self._recover()
            while self._updates:
                yield next(iter(self._updates))
            while len(self) < self._scheduler.batch_size and (request := next(requests, None)):
                self.add(request)
            if not self:
                return
            self._advance()

    def _advance(self) -> None:
        self._recover()
        self._was_interrupted = True
        self._admit()
        self._scheduler.step()
        self._report()
        self._was_interrupted = False

    def _recover(self) -> None:
        """An interrupt can land anywhere in a step, so all but the answers is made anew."""
        if self._was_interrupted:
            self._scheduler.clear()
            for entry in self._entries.values():
                if entry.job and not entry.result.finish_reason:
                    entry.answer.result().roll_back()
                entry.job = None
            self._report()
            self._was_interrupted = False

    def _admit(self) -> None:
        new = [e for e in self._entries.values() if not e.job and not e.result.finish_reason]
        if not new:
            return
        answers = [entry.answer for entry in new]
        if not self._scheduler:
            wait(answers, return_when=FIRST_COMPLETED)
        wait(answers, max(new[-1].deadline - monotonic(), 0))
        for entry in filter(lambda entry: entry.answer.done(), new):
            if isinstance(error := entry.answer.exception(), Exception):
                entry.result.error, entry.result.finish_reason = error, "error"
            else:
                answer = entry.answer.result()
                entry.job = Job(TASKS[answer.request.mode](answer))
                self._scheduler.waiting.append(entry.job)

    def _report(self) -> None:
        """Turn what is new into updates. Done again after an interrupt, it doubles nothing."""
        for id, entry in list(self._entries.items()):
            result, (sent, rest) = entry.result, entry.sent
            if entry.job and entry.job.error:
                result.error, result.finish_reason = entry.job.error, "error"
            is_over = result.finish_reason is not None
            if is_over or sent < len(result.pieces):
                data = rest + b"".join(result.pieces[sent:])
                text, used = codecs.utf_8_decode(data, "replace", is_over)
                if text or is_over:
                    update = Update(id, text, result if is_over else None)
                    self._updates.setdefault((entry, len(result.pieces), is_over), update)
                entry.sent = len(result.pieces), data[used:]
            if is_over:
                del self._entries[id]
