"""Users' files as a stream of documents or records, read as they are declared."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "options": ["ReadOptions"],
    "formats": ["corpus_files", "skipped_files"],
    "read": ["Record", "documents", "records"],
    "sample": ["sample_corpora", "sample_gold", "sample_queries", "sample_tasks"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
