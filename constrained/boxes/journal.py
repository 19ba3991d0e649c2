"""A results file that a job appends to, and resumes from after a kill."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from constrained.boxes.records import Record, read_records, to_line
from constrained.boxes.sources import Item
from constrained.errors import InputError
from constrained.files import replacing

SYNC_SECONDS = 5.0  # at most this much work is repeated after a power cut
LONGEST_SETTING = 100  # characters; every record holds the settings, so a longer one is digested


class Journal:
    """`done` holds the keys of the items with a record. `failed` counts the errors among them."""

    def __init__(self, path: Path, settings: Mapping[str, Any], retry: bool) -> None:
        self.path = path
        self.settings = {name: _brief(v) for name, v in settings.items() if v is not None}
        self.done: set[tuple[str, str]] = set()
        self.failed = 0
        self._file: BinaryIO | None = None
        self._synced = monotonic()
        if path.exists():
            for record in read_records(path):
                self._check(record)
                if not (retry and "error" in record):
                    self._count(record)
            if retry or not _ends_a_line(path):
                kept = (r for r in read_records(path) if not (retry and "error" in r))
                with replacing(path) as file:
                    file.writelines(map(to_line, kept))

    def _check(self, record: Record) -> None:
        if not isinstance(theirs := record.get("settings"), dict):
            raise InputError(f"{self.path} was not written by a job; choose another output")
        ours = self.settings
        if names := [n for n in sorted({*theirs, *ours}) if theirs.get(n) != ours.get(n)]:
            differences = (f"{n} was {theirs.get(n)!r} and is now {ours.get(n)!r}" for n in names)
            raise InputError(
                f"{self.path} holds results of other settings: {'; '.join(differences)}. Use the "
                "earlier settings, or another output"
            )

    def _count(self, record: Record) -> None:
        self.done.add(Item.of(record["image"], record.get("entry", {})).key)
        self.failed += "error" in record

    def waiting(self, items: Sequence[Item]) -> list[Item]:
        """The items with no record. Refuses a picture that was done with a query since changed."""
        images = {item.image for item in items}
        for image, query in sorted(self.done - {item.key for item in items}):
            if image in images:
                raise InputError(
                    f"{self.path} holds a result for {image} with other settings, {query}. "
                    "Remove that line, or choose another output"
                )
        return [item for item in items if item.key not in self.done]

    def write(self, record: Record) -> None:
        self._file = self._file or self.path.open("ab")
        self._file.write(to_line(record | {"settings": self.settings}))
        self._file.flush()
        if monotonic() > self._synced + SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = monotonic()
        self._count(record)

    def close(self) -> None:
        if self._file:
            self._file.close()


@contextmanager
def open_journal(
    path: Path, settings: Mapping[str, Any], *, retry: bool = False
) -> Iterator[Journal]:
    """Refuses an unrelated file, other settings and a second job. `retry` drops the errors."""
    real = path.resolve()
    try:
        with FileLock(real.with_name(f".{real.name}.lock"), timeout=0):
            journal = Journal(path, settings, retry)
            try:
                yield journal
            finally:
                journal.close()
    except Timeout:
        raise InputError(f"another job is writing to {path}") from None


def _brief(value: Any) -> Any:
    text = json.dumps(value, sort_keys=True)
    is_short = len(text) <= LONGEST_SETTING
    return json.loads(text) if is_short else f"sha256:{sha256(text.encode()).hexdigest()[:16]}"


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1, 0))
        return file.read() in (b"", b"\n")
