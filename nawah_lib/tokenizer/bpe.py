"""Plain byte-level BPE: count pre-tokens, learn merges from the counts, assemble a tokenizer."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nawah_lib.tokenizer.aligned import aligned_merges
from nawah_lib.tokenizer.dictionary import ALPHABET, Merge
from nawah_lib.tokenizer.folder import SPECIAL_TOKENS, add_special_tokens, frame_documents
from nawah_lib.tokenizer.normal_form import arabic_normalizer as arabic_normalizer
from nawah_lib.tokenizer.normal_form import is_standard
from nawah_lib.tokenizer.sampling import passages

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# tiktoken's o200k pattern. Unlike GPT-2's it keeps vowel marks with their letters. gigatoken
# recognises it by its exact spelling, so an equivalent pattern would lose the fast encoder.
SPLIT_PATTERN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
# No pre-token of o200k reaches across the start of such a space.
_BEFORE_WORD = re.compile(r" (?=\S)")
_MAX_PENDING = 1 << 20  # distinct pieces held before they are split into pre-tokens


def pre_tokenizer(pattern: str = "") -> pre_tokenizers.PreTokenizer:
    """Return what splits a text into pre-tokens, spelt in GPT-2's byte-level alphabet.

    Each match of the regular expression is a pre-token, and so is the text between two matches.
    """
    split = pre_tokenizers.Split(Regex(pattern or SPLIT_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, to_bytes])


def pre_tokens(text: str, pattern: str = "") -> list[str]:
    """Return the pre-tokens of a text, in the byte-level alphabet."""
    return [word for word, _ in pre_tokenizer(pattern).pre_tokenize_str(text)]


class PreTokenCounter:
    """Counts what `pre_tokenizer` gives. With o200k it runs once for each distinct word."""

    def __init__(self, normalizer: normalizers.Normalizer | None = None, pattern: str = "") -> None:
        self._normalizer, self._splitter = normalizer, pre_tokenizer(pattern)
        # Another pattern may reach across spaces.
        self._by_word = pattern in ("", SPLIT_PATTERN)
        self._counts: Counter[str] = Counter()
        self._openings: Counter[str] = Counter()
        self._after_space: Counter[str] = Counter()

    def add(self, texts: Iterable[str]) -> None:
        """Count the pre-tokens of more texts."""
        for text in texts:
            for part in passages(text, inside_words=True):
                normal = self._normalizer.normalize_str(part) if self._normalizer else part
                opening, *rest = _BEFORE_WORD.split(normal) if self._by_word else [normal]
                self._openings[opening] += 1
                self._after_space.update(rest)
            if not self._by_word or len(self._openings) + len(self._after_space) > _MAX_PENDING:
                self.counts()

    def counts(self) -> Counter[str]:
        """Return pre-token -> count for all texts so far."""
        split, counts = self._splitter.pre_tokenize_str, self._counts
        for lead, pending in (("", self._openings), (" ", self._after_space)):
            for piece, count in pending.items():
                for word, _ in split(lead + piece):
                    counts[word] = counts.get(word, 0) + count
            pending.clear()
        return counts


def plain_merges(counts: Mapping[str, int], size: int) -> list[Merge]:
    """Return the merges of `BpeTrainer` for `size` tokens, the 256 bytes among them."""
    # `BpeTrainer` itself must be shown every occurrence, and stalls on very long pre-tokens.
    return aligned_merges(counts, {}, alpha=0, size=size)


def assemble(
    merges: Sequence[Merge], normalizer: normalizers.Normalizer | None = None, pattern: str = ""
) -> Tokenizer:
    """Return the tokenizer whose ids are the special tokens, the 256 bytes, then the merges."""
    # With another split pattern a merge may spell a special token, which text must never become.
    barred, kept = set(SPECIAL_TOKENS.values()), []
    for left, right in merges:
        if barred.isdisjoint([left, right, left + right]):
            kept.append((left, right))
        else:
            barred.add(left + right)
    tokens = [*SPECIAL_TOKENS.values(), *ALPHABET, *map("".join, kept)]
    vocab = {token: place for place, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(vocab, kept))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer(pattern)
    tokenizer.decoder = decoders.ByteLevel()
    if is_standard(normalizer):
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    add_special_tokens(tokenizer, SPECIAL_TOKENS)
    tokenizer.encode_special_tokens = True
    frame_documents(tokenizer, SPECIAL_TOKENS["bos"], SPECIAL_TOKENS["eos"])
    return tokenizer
