"""The stage 06_lora_probe."""

from nawah_lib.runs import lazy_names

_MODULES = {"results": ["conclusion", "loss_verdict", "plot_gradients", "plot_loss", "plot_memory"]}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
