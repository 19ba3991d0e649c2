"""Every error that the package raises on purpose."""


class ConstrainedError(Exception):
    """Base of every error raised on purpose."""


class GrammarError(ConstrainedError):
    """A grammar cannot be loaded, or cannot be used with a vocabulary."""


class TextRejected(ConstrainedError):
    """A text is not a sentence of the grammar."""


class TokenRejected(ConstrainedError):
    """A token is not allowed in the state that it was offered to."""


class InputError(ConstrainedError, ValueError):
    """An argument, a setting or a file is not what it must be."""


class BudgetError(InputError):
    """A token budget is too small for the grammar."""


def whole_number(name: str, value: object, least: int) -> None:
    """Refuse a setting unless it is an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")


def point_at(text: str, offset: int, message: str) -> str:
    """Add to a message the line, the column and an excerpt with a caret under `offset`."""
    line_start = text.rfind("\n", 0, offset) + 1
    before = text[max(line_start, offset - 60) : offset].expandtabs()
    after = text[offset : offset + 40].partition("\n")[0]
    line, column = text.count("\n", 0, offset) + 1, offset - line_start + 1
    return f"line {line}, column {column}: {message}\n  {before}{after}\n  {' ' * len(before)}^"
