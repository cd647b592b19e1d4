"""Masked-language-model pretraining: data, recipes, the method, and the job that joins them."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "data": ["ChunkStream", "Data", "Vocabulary"],
    "recipes": ["Recipe", "DISTIL", "EMBED", "FAST", "REFERENCE"],
    "model": ["build_model", "first_position"],
    "method": ["train_step"],
    "checks": ["Checked"],
    "job": ["PretrainJob"],
    "heldout": ["masked_score"],
    "texts": ["retype", "short_texts"],
    "teacher": ["Teacher"],
    "head": ["TextHead", "new_head"],
    "table": ["embed", "fit_table"],
    "lesson": ["Crops", "table_from_crops", "text_targets", "text_vectors"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
