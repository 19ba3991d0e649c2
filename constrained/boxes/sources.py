"""Lists a job's pictures, from files, folders and manifests."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from constrained.errors import InputError
from constrained.files import read_text
from constrained.pictures import SUFFIXES

MANIFESTS = ".jsonl", ".ndjson"
QUERY_FIELDS = {"labels": list, "task": str, "prompt": str}


class Item(NamedTuple):
    """A picture's absolute path, and its manifest line's other fields as JSON."""

    image: str
    entry: str = "{}"

    @classmethod
    def of(cls, image: str | PathLike[str], fields: dict[str, Any]) -> Item:
        return cls(os.path.abspath(image), json.dumps(fields, sort_keys=True))

    @property
    def fields(self) -> dict[str, Any]:
        return dict(json.loads(self.entry))

    @property
    def query(self) -> dict[str, Any]:
        """The settings that this picture has for itself."""
        return {name: value for name, value in self.fields.items() if name in QUERY_FIELDS}


def list_items(inputs: Iterable[str | PathLike[str]], skip: Path | None = None) -> list[Item]:
    """Each item once, in a fixed order. Hidden names and the folder `skip` are passed over."""
    items: list[Item] = []
    for path in map(Path, inputs):
        if path.is_dir():
            found = [Item.of(image, {}) for image in _pictures_under(path, skip)]
        elif path.suffix.lower() in MANIFESTS:
            found = list(_manifest(path))
        elif path.exists():
            found = [Item.of(path, {})]
        else:
            raise InputError(f"cannot read {path}: there is no such file or folder")
        if not found:
            raise InputError(f"{path} holds no pictures")
        items += found
    return list(dict.fromkeys(items))


def _pictures_under(folder: Path, skip: Path | None) -> Iterator[str]:
    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    seen = {os.path.realpath(skip)} if skip else set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES:
                yield os.path.join(parent, name)


def _manifest(path: Path) -> Iterator[Item]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                yield _entry(json.loads(line), path.parent)
        except (ValueError, RecursionError) as error:
            cause = f"it is not JSON: {error.msg}" if hasattr(error, "msg") else error
            raise InputError(f"{path}, line {number}: {cause}") from None


def _entry(value: Any, folder: Path) -> Item:
    given = value.items() if isinstance(value, dict) else [("image", value)]
    known = {"image", *QUERY_FIELDS}
    fields = {
        name if (name := key.strip().lower()) in known else key: field
        for key, field in given
        if field is not None
    }
    if not isinstance(image := fields.pop("image", None), str) or not image:
        raise ValueError('each line needs an "image", the path of a picture')
    for name, kind in QUERY_FIELDS.items():
        if not isinstance(fields.get(name, kind()), kind):
            raise ValueError(f'"{name}" must be a {"list" if kind is list else "string"}')
    return Item.of(folder / image, fields)
