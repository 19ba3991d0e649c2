"""A line of progress on standard error, for work that turns out to be long."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic

QUIET_SECONDS = 2.0


class Progress:
    """A terminal's line is rewritten five times a second. A log gets a line every ten seconds."""

    def __init__(self, describe: Callable[[], str], *, enabled: bool = True) -> None:
        self._describe, self._enabled = describe, enabled
        self._due, self._was_shown = monotonic() + QUIET_SECONDS, False

    def tick(self) -> None:
        if self._enabled and monotonic() >= self._due:
            is_live = sys.stderr.isatty()
            self._show("" if is_live else "\n")
            self._due, self._was_shown = monotonic() + (0.2 if is_live else 10), True

    def close(self) -> None:
        if self._was_shown:
            self._show("\n")

    def _show(self, end: str) -> None:
        rewind = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(rewind + self._describe(), end=end, file=sys.stderr, flush=True)
