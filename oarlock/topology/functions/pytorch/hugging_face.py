"""The conventions of Transformers. It is never imported here: a module of it has done so."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.topology.functions.aten import registry
from oarlock.topology.functions.function import Padded

RANDOM_SETTINGS = (
    "In a Transformers config, set any layerdrop to 0, and apply_spec_augment to False."
)

# Its mixtures of experts call this where torch has no kernel for a grouped product.
registry.OPERATORS.setdefault(
    "transformers.grouped_mm_fallback.default", registry.OPERATORS["aten._grouped_mm.default"]
)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_model(module: Any) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def is_cache(value: Any) -> bool:
    """Whether it holds keys and values for generating, which training has no use for."""
    return _is_a(value, "transformers.cache_utils", "Cache")


def prepare(module: Any) -> None:
    """Change the copy of a module that is about to be exported."""
    if _is_model(module) and getattr(module.config, "use_cache", False):
        module.config.use_cache = False


def max_length(module: Any, *, of_tokens: bool) -> int | None:
    """The most steps that the models in `module` have positions for, in a field of some kind."""
    model = next(filter(_is_model, module.modules()), None)
    if model is None or not (of_tokens or model.main_input_name == "input_ids"):
        return None
    config = model.config.get_text_config()
    found = [
        getattr(config, f"max_{kind}", None) for kind in ("position_embeddings", "target_positions")
    ]
    return next((each for each in found if isinstance(each, int) and each > 0), None)


def with_own_padding(
    module: Any, fields: Sequence[Padded], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments of a call, padded as the model's tokenizer and collator would pad them.

    Args:
        fields: The batch's sequences, which are padded with zeros.
    """
    is_peft = _is_a(module, "peft.peft_model", "PeftModel")
    model = module.get_base_model() if is_peft else module
    if not _is_model(model):
        return args, kwargs
    accepted = inspect.signature(model.forward).parameters
    own = inspect.signature(module.forward).parameters.values()
    named = [each.name for each in own if each.kind == each.POSITIONAL_OR_KEYWORD] or [*accepted]
    if len(args) > len(named) or kwargs.keys() & named[: len(args)]:
        return args, kwargs
    given = dict(zip(named, args, strict=False)) | kwargs
    given = {name: v.values if isinstance(v, Padded) else v for name, v in given.items()}
    masks = {name: f.mask for name, each in given.items() for f in fields if f.values is each}
    main = next(
        (name for name in ("input_ids", "inputs_embeds", model.main_input_name) if name in masks),
        None,
    )
    if main and "attention_mask" in accepted and given.get("attention_mask") is None:
        given["attention_mask"] = masks[main]
    if "labels" in masks and jnp.issubdtype(given["labels"].dtype, jnp.signedinteger):
        given["labels"] = jnp.where(masks["labels"], given["labels"], -100)
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None)
    for prefix in ("", "decoder_"):
        ids, mask = given.get(f"{prefix}input_ids"), given.get(f"{prefix}attention_mask")
        if not (isinstance(mask, jax.Array) and mask.ndim == 2):
            mask = None
        elif mask.dtype == bool:
            given[f"{prefix}attention_mask"] = mask.astype(jnp.int32)
        mask = masks.get(f"{prefix}input_ids", mask)
        if not (
            fields and isinstance(ids, jax.Array) and mask is not None and isinstance(pad, int)
        ):
            continue
        if mask.shape == ids.shape and 0 < pad < getattr(config, "vocab_size", 0):
            given[f"{prefix}input_ids"] = jnp.where((mask == 0) & (ids == 0), pad, ids)
    return (), given
