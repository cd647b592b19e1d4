"""Megatron .bin/.idx datasets: write, read, split, merge and verify."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "cuts": ["SplitOptions", "plan_shards"],
    "encoder": ["choose_encoder"],
    "index": ["bin_path", "idx_path", "read_index", "write_index"],
    "overlap": ["leaks_in_texts", "leaks_in_tokens"],
    "shards": ["merge_datasets", "split_dataset"],
    "tokens": ["open_tokens"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
