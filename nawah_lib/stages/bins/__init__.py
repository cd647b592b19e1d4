"""The stage 02_bins."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "settings": ["tokenizer_folder"],
    "results": ["conclusion", "first_sequences", "plot_corpus"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
