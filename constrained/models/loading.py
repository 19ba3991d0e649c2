"""From a name or a path to a model."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any

from constrained.errors import InputError, ModelError
from constrained.models.model import BlockShape

if TYPE_CHECKING:
    from constrained.models.transformers_model import TransformersModel

_HUB_OPTIONS = "revision", "cache_dir", "token", "local_files_only", "subfolder"


def load_model(
    name_or_path: Any,
    *,
    device: str | None = None,
    dtype: Any = None,
    trust_remote_code: bool = False,
    tokenizer: Any = None,
    processor_options: dict[str, Any] | None = None,
    blocks: BlockShape | None = None,
    **options: Any,
) -> TransformersModel:
    """Load a causal or vision-language model, or wrap a loaded one with its `tokenizer`.

    It runs on a GPU if there is one, in the checkpoint's type, and else in float32. Other
    `options` go to `from_pretrained`. `blocks` is for a model trained to draft blocks.
    """
    try:
        import torch
        import transformers

        from constrained.models.locate_anything import LocateAnything
        from constrained.models.transformers_model import TransformersModel
    except ImportError as error:
        raise ModelError(f'{error}: install the extra, with pip install ".[models]"') from None
    if not isinstance(name_or_path, str | PathLike):
        if tokenizer is None or device or dtype or options or processor_options:
            raise InputError("a model that is already loaded takes a tokenizer, and no options")
        if name_or_path.config.model_type == "locateanything":
            return LocateAnything(name_or_path, tokenizer)
        return TransformersModel(name_or_path, tokenizer, blocks=blocks)

    name = str(name_or_path)
    source = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    try:
        target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        options["dtype"] = dtype or (torch.float32 if target.type == "cpu" else "auto")
        settings, _ = transformers.PretrainedConfig.get_config_dict(name, **source)
        kind = settings.get("model_type")
        is_remote = kind not in transformers.CONFIG_MAPPING and "auto_map" in settings
        if is_remote and not trust_remote_code:
            raise ModelError(
                f"{name} runs Python code from its own repository. If you trust that code, pass "
                "trust_remote_code=True, or --trust-remote-code on the command line"
            )
        source["trust_remote_code"] = trust_remote_code
        config = transformers.AutoConfig.from_pretrained(name, **source)
        sees = hasattr(config, "vision_config")
        family = transformers.AutoModelForImageTextToText if sees else None
        if kind == "locateanything":
            if not transformers.__version__.startswith("4."):
                raise ModelError(
                    f"{name}'s own code needs transformers 4.57, not {transformers.__version__}: "
                    'pip install ".[locate]"'
                )
            # Its config asks for a GPU kernel, and overrides the keyword of from_pretrained.
            family, config._attn_implementation = transformers.AutoModel, "sdpa"
            if target.type == "cuda" and options["dtype"] not in (torch.float32, "float32"):
                # Left to choose, the tower takes flash-attn if installed, which saves gigabytes.
                config.vision_config._attn_implementation = None
        elif config.is_encoder_decoder:
            raise ModelError(f"{name} is an encoder-decoder: use LogitsProcessor with its generate")
        reader = transformers.AutoProcessor if sees else transformers.AutoTokenizer
        if tokenizer is None:
            tokenizer = reader.from_pretrained(name, **source, **processor_options or {})
        family = family or transformers.AutoModelForCausalLM
        network = family.from_pretrained(name, config=config, **source, **options)
        network = network if "device_map" in options else network.to(target)
    except (OSError, ValueError, ImportError, RuntimeError, AssertionError) as error:
        extra = '. Its imports are in the extra: pip install ".[locate]"'
        hint = extra if isinstance(error, ImportError) and trust_remote_code else ""
        raise ModelError(f"cannot load {name}: {str(error).strip()}{hint}") from error
    if kind == "locateanything":
        return LocateAnything(network, tokenizer)
    return TransformersModel(network, tokenizer, blocks=blocks)
