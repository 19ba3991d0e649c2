"""A copy of a network's modules that shares its weights, so that a pass alters only the copy."""

from __future__ import annotations

import copy
from functools import partial
from types import MethodType
from typing import Any


def shadow_of(network: Any) -> Any:
    """It has its own config, attributes and hooks. Those that the network has now come along."""
    network = getattr(network, "_orig_mod", network)  # torch.compile's wrapper calls the original
    twins: dict[int, Any] = {}
    copy.deepcopy(network.config, twins)  # which notes there each config inside it, too
    modules = list(network.modules())
    twins.update((id(module), object.__new__(type(module))) for module in modules)

    def twin(value: Any) -> Any:
        # accelerate replaces `forward` with functions that are bound to the module.
        if isinstance(value, MethodType):
            return MethodType(value.__func__, twins.get(id(value.__self__), value.__self__))
        if isinstance(value, partial):
            bound = partial(value.func, *map(twin, value.args), **value.keywords)
            vars(bound).update(vars(value))
            return bound
        return value.copy() if isinstance(value, dict) else twins.get(id(value), value)

    for module in modules:
        fields = {name: twin(value) for name, value in vars(module).items()}
        fields.pop("_compiled_call_impl", None)
        fields["_parameters"] = module._parameters
        fields["_modules"] = {name: twin(child) for name, child in module._modules.items()}
        vars(twins[id(module)]).update(fields)
    return twins[id(network)]
