"""The stage 05_ngram."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "results": ["conclusion", "plot_ablation", "plot_collisions", "plot_gates"],
    "examples": ["serve"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
