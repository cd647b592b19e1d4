"""Hashed n-gram memory: addressing, table files, the host store and the memory layer."""

from importlib import import_module
from typing import Any

# Names load on first use, so that addressing does not wait for transformers.
_MODULES = {
    "layout": ["NGramLayout"],
    "addressing": ["canonical_token_ids", "document_distance", "ngram_row_indices"],
    "files": [
        "TableReader",
        "save_table_file",
        "read_table_metadata",
        "load_table_file",
        "copy_rows_from_file",
    ],
    "store": ["HostStore"],
    "layer": ["MemoryConfig", "NGramMemory"],
    "model": [
        "attach_memory",
        "attach_saved_memory",
        "gate_values",
        "load_memory_model",
        "memory_of",
        "save_memory_model",
    ],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
