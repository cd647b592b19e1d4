"""Hashed n-gram memory: addressing, table files, the host store and the memory layer."""

from nawah_lib.runs import lazy_names

# Names load on first use, so that addressing does not wait for transformers.
_MODULES = {
    "layout": ["MemoryConfig", "NGramLayout", "PRIME_STRIDE", "HASH_SEED", "MIX_SHIFT"],
    "addressing": ["canonical_token_ids", "document_distance", "ngram_row_indices"],
    "tensorfile": ["LOAD_CHUNK_ROWS"],
    "files": [
        *("TableReader", "save_table_file", "load_table_file"),
        *("read_table_metadata", "copy_rows_from_file"),
        *("NGRAM_TABLES_FILE", "NGRAM_TABLES_EMA_FILE", "NGRAM_OPTIMIZER_FILE"),
    ],
    "store": ["HostStore"],
    "layer": ["NGramMemory"],
    "callback": ["TableCallback"],
    "model": [
        *("attach_memory", "memory_of", "gate_values"),
        *("save_memory_model", "load_memory_model", "attach_saved_memory"),
    ],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
