"""Changes that Ctrl-C must not leave half done."""

from collections.abc import Callable


def whole(change: Callable[[], object]) -> None:
    """Make a change, and if it is interrupted make it again. Twice must equal once."""
    try:
        change()
    except BaseException:
        change()
        raise
