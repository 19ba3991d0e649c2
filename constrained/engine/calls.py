"""The calling convention that `generate`, `beam_search`, `sample` and `detect` share.

Each takes one input or a list of them, and `[]` is a list of none. `images` has an entry for
each prompt of a list; for a single prompt, all of it belongs to that prompt.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from inspect import signature
from typing import Any

from constrained.errors import InputError
from constrained.models.model import Model, Prompt, is_chat


def prompt_list(prompts: Any, images: Any) -> tuple[list[Any], Sequence[Any], bool]:
    """The prompts, the pictures of each, and whether it was one prompt and no list."""
    images = () if images is None else images
    if _is_one_prompt(prompts):
        is_wrapped = isinstance(images, list | tuple) and len(images) == 1
        return [prompts], images if is_wrapped else [images], True
    if not isinstance(prompts, Iterable):
        raise InputError(f"a prompt is a string, chat messages or token ids, not {prompts!r:.60}")
    listed = list(prompts)
    if len(listed) == 1 and isinstance(images, list | tuple) and len(images) > 1:
        return listed, [images], False
    return listed, per_prompt("images", images, len(listed)), False


def or_empty_prompt(model: Model, prompts: Any) -> Any:
    """For a model that can start from no tokens, `[]` as a `prompt` is those token ids."""
    if isinstance(prompts, list | tuple) and not prompts:
        with suppress(InputError):
            return model.encode(())
    return prompts


def _is_one_prompt(value: Any) -> bool:
    if isinstance(value, str | Prompt) or is_chat(value):
        return True
    if hasattr(value, "ndim"):
        return bool(value.ndim == 1)
    return isinstance(value, Sequence) and len(value) > 0 and hasattr(value[0], "bit_count")


def per_prompt(name: str, value: Any, prompts: int) -> Sequence[Any]:
    """A setting for each prompt, from one for all or from a list."""
    if not isinstance(value, list | tuple) or not value:
        return [value] * prompts
    if len(value) != prompts:
        raise InputError(f"{name} has {len(value)} entries for {prompts} prompts")
    return value


def check_options(function: Any, options: Iterable[str], taker: Any) -> None:
    """Refuse a keyword that `function` would pass on to `taker` in vain."""
    known = {
        name
        for each in (function, taker)
        for name, parameter in signature(each).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name != "id"
    }
    for name in sorted(set(options) - known):
        hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(name, known, 1))
        raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}{hint}")


def raise_first(errors: Sequence[BaseException | None], results: Any) -> None:
    """Raise the first error, if any, with all the `results` on it."""
    for i, error in enumerate(errors):
        if error:
            vars(error)["results"] = results
            if len(errors) > 1:
                error.add_note(f"It was raised for item {i} of {len(errors)}.")
            raise error
