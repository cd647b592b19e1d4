"""The training loop, checkpoints, optimisers and blocked loss that all trained stages share."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "job": ["Job"],
    "loop": ["DivergedError", "Stepper", "train"],
    "optimizers": ["Muon", "adamw"],
    "devices": ["choose_device", "seeded"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
