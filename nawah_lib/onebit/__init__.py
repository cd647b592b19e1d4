"""LoRA through a packed 1-bit GGUF model. The names below import torch only when used."""

from importlib import import_module
from typing import Any

# The probe's defaults stand here, where settings and flags can read them without torch.
PROBE_TEXT = "A single bit for each weight still lets a gradient through to the adapter."
MICRO_BATCH = 8  # In tokens
_HOMES = {
    "load_model": "model",
    "load_tokenizer": "vocabulary",
    "lora_parameters": "layers",
    "create_adapter": "adapter",
    "save_adapter": "adapter",
    "pack_linear": "layers",
    "generate": "finetune",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
