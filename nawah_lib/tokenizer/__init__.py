"""The pre-token dictionary, plain and aligned BPE, segmenters, fertility and the grid."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "bpe": [
        *("SPLIT_PATTERN", "PreTokenCounter"),
        *("assemble", "plain_merges", "pre_tokens"),
    ],
    "aligned": ["aligned_merges", "pair_scores"],
    "controls": ["load_tokenizers", "plot_tokenizers", "score_tokenizers"],
    "dictionary": ["read_dictionary", "spell", "unspell", "write_dictionary"],
    "fertility": ["cut_table", "fertility_table", "split_tokens", "token_texts"],
    "folder": [
        *("decode_each", "find_tokenizer", "load_tokenizer", "save_tokenizer"),
        *("special_ids", "tokenizer_fingerprint", "vocabulary_size"),
    ],
    "normal_form": ["add_normalization", "arabic_normalizer", "standard_normalizer"],
    "sampling": ["equal_words"],
    "segmenters": ["Segmenter"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
