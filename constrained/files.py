"""Reading and writing users' files."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

from constrained.errors import InputError


def read_text(path: str | PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8 text") from None
