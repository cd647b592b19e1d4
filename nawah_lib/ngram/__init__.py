"""Hashed n-gram memory: addressing, table files, the host store and the memory layer."""

from nawah_lib.runs import lazy_names

# Names load on first use, so that addressing does not wait for transformers.
_MODULES = {
    "layout": ["NGramLayout", "PRIME_STRIDE", "HASH_SEED", "MIX_SHIFT"],
    "addressing": ["canonical_token_ids", "document_distance", "ngram_row_indices"],
    "files": [
        "TableReader",
        "save_table_file",
        "read_table_metadata",
        "load_table_file",
        "copy_rows_from_file",
        *("NGRAM_TABLES_FILE", "NGRAM_TABLES_EMA_FILE", "NGRAM_OPTIMIZER_FILE", "LOAD_CHUNK_ROWS"),
    ],
    "store": ["HostStore"],
    "layer": ["MemoryConfig", "NGramMemory"],
    "training": ["TableCallback"],
    "model": [
        "attach_memory",
        "attach_saved_memory",
        "gate_values",
        "load_memory_model",
        "memory_of",
        "save_memory_model",
    ],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
