"""The stage 03_split."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "stage": ["open_inputs", "planned_shards", "preview"],
    "results": ["conclusion", "plot_shards"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
