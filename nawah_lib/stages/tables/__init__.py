"""The stage 07_tables."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "stage": ["open_segmenter"],
    "results": ["plot_alignment", "plot_languages", "read_tables"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
