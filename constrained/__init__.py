"""Grammar-constrained decoding. Names load on first use, so importing this loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from constrained.errors import (
    BudgetError,
    ConstrainedError,
    GrammarError,
    InputError,
    TextRejected,
    TokenRejected,
)

if TYPE_CHECKING:
    from constrained.automaton.automaton import Automaton
    from constrained.automaton.state import State
    from constrained.automaton.vocabulary import Vocabulary
    from constrained.boxes.detections import Detections
    from constrained.boxes.language import box_grammar
    from constrained.boxes.parsing import parse_boxes
    from constrained.grammar.grammar import Grammar
    from constrained.integrations.logits_processor import LogitsProcessor

_HOMES = {
    "Automaton": "automaton.automaton",
    "State": "automaton.state",
    "Vocabulary": "automaton.vocabulary",
    "Detections": "boxes.detections",
    "box_grammar": "boxes.language",
    "parse_boxes": "boxes.parsing",
    "Grammar": "grammar.grammar",
    "LogitsProcessor": "integrations.logits_processor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'constrained' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"constrained.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "Automaton",
    "BudgetError",
    "ConstrainedError",
    "Detections",
    "Grammar",
    "GrammarError",
    "InputError",
    "LogitsProcessor",
    "State",
    "TextRejected",
    "TokenRejected",
    "Vocabulary",
    "box_grammar",
    "parse_boxes",
]
