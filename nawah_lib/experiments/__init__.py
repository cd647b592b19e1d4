"""Experiments that pretrain several arms and compare them."""

from nawah_lib.runs import lazy_names

__all__, __getattr__, __dir__ = lazy_names(__name__, {"sweeps": ["sweep"]})
