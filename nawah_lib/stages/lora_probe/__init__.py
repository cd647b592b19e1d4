"""The stage 06_lora_probe, and the fine-tune that `nawah finetune` runs."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "settings": ["FinetuneSettings"],
    "stage": ["run_finetune"],
    "results": [
        *("conclusion", "chat_conclusion", "loss_verdict"),
        *("plot_gradients", "plot_loss", "plot_memory"),
    ],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
