"""LoRA through a packed 1-bit GGUF model. The names below import torch only when used."""

from importlib import import_module
from typing import Any

_HOMES = {
    "load_model": "model",
    "load_tokenizer": "vocabulary",
    "lora_parameters": "layers",
    "create_adapter": "adapter",
    "save_adapter": "adapter",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
