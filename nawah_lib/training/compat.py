"""The names that transformers has changed within the versions that Nawah supports."""

from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""The keyword and output field of a model's cache. A model ignores a keyword that it lacks."""


def enable_checkpointing(model: Any, **options: Any) -> None:
    """Recompute each block in the backward pass, with these options of torch's `checkpoint`."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)(options or None)


def disable_checkpointing(model: Any) -> None:
    """Undo `enable_checkpointing`."""
    disable = getattr(model, "activation_checkpointing_disable", None)
    (disable or model.gradient_checkpointing_disable)()
