"""Finds a job's pictures again after their folder has moved."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from constrained.errors import InputError
from constrained.pictures import open_picture


def file_digest(path: str | PathLike[str]) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except (OSError, ValueError):
        return None


class Moves:
    """A picture that is gone is looked for, by the end of its path, in and above some folders.

    It must have the content that its record digests or, in a record without a digest, the size.
    """

    def __init__(self, near: Iterable[str | PathLike[str]]) -> None:
        paths = [Path(os.path.abspath(path)) for path in near]
        self._folders = list(dict.fromkeys(f for path in paths for f in (path, *path.parents)))
        self._known: list[tuple[Path, Path]] = []  # old and new folders

    @property
    def any_found(self) -> bool:
        return bool(self._known)

    def locate(self, record: dict[str, Any]) -> dict[str, Any]:
        old = Path(record["image"])
        if not old.is_absolute() or os.path.lexists(old):
            return record
        guesses = ((start, folder) for start in reversed(old.parents) for folder in self._folders)
        for moves in self._known, guesses:
            for start, folder in moves:
                if old.is_relative_to(start) and _is_of(
                    new := folder / old.relative_to(start), record
                ):
                    self._known += [(start, folder)] * (moves is guesses)
                    return record | {"image": str(new)}
        return record

    def follow(self, path: str) -> set[str]:
        """Where something that lay beside the pictures may be now."""
        found = set()
        for start, folder in self._known:
            while start.name and start.name == folder.name:
                start, folder = start.parent, folder.parent
            if Path(path).is_relative_to(start):
                found.add(str(folder / Path(path).relative_to(start)))
        return found


def _is_of(path: Path, record: dict[str, Any]) -> bool:
    if not os.path.isfile(path):
        return False
    if record.get("sha256"):
        return bool(file_digest(path) == record["sha256"])
    try:
        return list(open_picture(path).size) == record.get("size") or "error" in record
    except InputError:
        return "error" in record
