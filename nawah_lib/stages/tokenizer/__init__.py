"""The stage 01_tokenizer."""

from nawah_lib.runs import lazy_names

__all__, __getattr__, __dir__ = lazy_names(__name__, {"results": ["conclusion", "plot_fertility"]})
