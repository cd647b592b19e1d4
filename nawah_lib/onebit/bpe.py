"""The BPE that a GGUF header describes, built so that it splits text as llama.cpp does."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE

from nawah_lib.onebit.container import GGUFFile
from nawah_lib.runs.errors import InputError

JOIN = "\ufdd1"
"""Before a text, it keeps SentencePiece from adding a space. Unicode keeps it out of all text."""

# Values of tokenizer.ggml.pre, the usual name of each kind first
_LLAMA3 = (
    *("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"),
    "jina-v5-nano",
)
_QWEN2 = ("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "megrez")
_GPT4O = ("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2")
_SINGLE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
WHOLE_WORDS_AND_BOS = (*_LLAMA3, "tekken")


def _patterns() -> dict[str, str]:
    """Return the regular expression of each pre-tokenizer that is one."""
    clitic, lead = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    by_case = [f"{lead}{upper}*{lower}+", f"{lead}{upper}+{lower}*"]
    words, marked = [clitic, lead + r"\p{L}+"], [clitic, lead + r"[\p{L}\p{M}]+"]
    digit, digits = r"\p{N}", r"\p{N}{1,3}"
    signs, slashed = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    alternatives = {
        (*_LLAMA3, "dbrx", "smaug-bpe"): [*words, digits, signs],
        ("tekken",): [*by_case, digit, slashed],
        _QWEN2: [*words, digit, signs],
        ("qwen35",): [*marked, digit, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"],
        _GPT4O: [*(f"{word}{clitic}?" for word in by_case), digits, slashed],
    }
    spaces = [r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    return {name: "|".join(own + spaces) for names, own in alternatives.items() for name in names}


@cache
def splitters() -> dict[str, Any]:
    """Return the pre-tokenizer for each value of tokenizer.ggml.pre, the usual names first."""
    words, to_bytes = (pre.ByteLevel(add_prefix_space=False, use_regex=x) for x in (True, False))
    digits = pre.Sequence([pre.Digits(individual_digits=True), words])
    splits = {name: pre.Split(Regex(pattern), "isolated") for name, pattern in _patterns().items()}
    return {
        "gpt-2": words,
        **dict.fromkeys(_SINGLE_DIGITS, digits),
        **{name: pre.Sequence([split, to_bytes]) for name, split in splits.items()},
    }


def check_pre_tokenizer(file: GGUFFile) -> None:
    """Refuse a file whose text would be split into other tokens than it was trained on."""
    rule = str(file.metadata.get("tokenizer.ggml.pre"))
    if file.metadata.get("tokenizer.ggml.model", "llama") != "llama" and rule not in splitters():
        raise InputError(
            f"{file.path}: tokenizer.ggml.pre is {rule[:60]}, a pre-tokenizer that Nawah does not "
            "know. Use another model, or upgrade Nawah."
        )


def split_rule(backend: Any) -> str | None:
    """Return the tokenizer.ggml.pre under which llama.cpp splits text as a tokenizer does."""
    text = "We'LL see 12345 camelCase a/\n/b  (x)\r\n\n\t عَرَبِيّ ٢٠٢٤ e\u0301 it's $9.99!\n  end  "
    if backend.pre_tokenizer is None or not hasattr(backend.model, "ignore_merges"):
        return None
    pieces = backend.pre_tokenizer.pre_tokenize_str(text)
    for rule, splitter in splitters().items():
        whole_words = rule in WHOLE_WORDS_AND_BOS
        if (splitter.pre_tokenize_str(text), whole_words) == (pieces, backend.model.ignore_merges):
            return rule
    return None


def build_tokenizer(header: Mapping[str, Any]) -> Any:
    """Build the tokenizer of a header, whose keys are given without their `tokenizer.`."""
    tokens = header["ggml.tokens"]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = {"llama": _sentencepiece, "gpt2": _byte_level}[header["ggml.model"]](header, ids)
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in zip(tokens, header.get("ggml.token_type", ()), strict=False)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    backend.encode_special_tokens = True
    return backend


def _merges(header: Mapping[str, Any], ids: dict[str, int]) -> Any:
    """Return the header's merges, or else those that the tokens' scores imply."""
    if "ggml.merges" in header:
        return [tuple(merge.split(" ")) for merge in header["ggml.merges"]]
    from transformers.tokenization_utils_base import generate_merges

    scores = zip(header["ggml.tokens"], header["ggml.scores"], strict=True)
    return generate_merges(ids, dict(scores))


def _byte_level(header: Mapping[str, Any], ids: dict[str, int]) -> Any:
    rule = header["ggml.pre"]
    model = BPE(ids, _merges(header, ids), ignore_merges=rule in WHOLE_WORDS_AND_BOS)
    backend: Any = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = splitters()[rule], decoders.ByteLevel()
    return backend


def _sentencepiece(header: Mapping[str, Any], ids: dict[str, int]) -> Any:
    backend: Any = Tokenizer(BPE(ids, _merges(header, ids), byte_fallback=True))
    # llama.cpp puts a space before each stretch of text, also if that starts with one.
    prefix = [normalizers.Prepend(" ")] * header.get("ggml.add_space_prefix", True)
    joins = [normalizers.Replace(text, "") for text in (f" {JOIN}", JOIN)]
    backend.normalizer = normalizers.Sequence([*prefix, *joins, normalizers.Replace(" ", "▁")])
    spelled = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*spelled, decoders.Strip(" ", 1)])
    return backend
