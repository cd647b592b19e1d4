"""The stage 04_pretrain."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "job": ["for_trained_weights"],
    "results": ["NoResult", "conclusion", "plot_loss", "plot_runs"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
