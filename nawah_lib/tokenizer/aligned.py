"""BPE whose merges are steered towards morpheme boundaries or, inverted, against them.

The method is Jonas Knobloch's (github.com/jonasknobloch/mbpe).
"""

from collections import Counter
from collections.abc import Mapping

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.dictionary import ALPHABET, BpeModel, Merge, Numbers, Words
from nawah_lib.tokenizer.lexicon import Boundaries, Lexicon, find_boundaries


def hundredths(alpha: float) -> int:
    """Return alpha as the trainer takes it, refusing one that it could only round."""
    if not 0 <= alpha <= 1 or abs(100 * alpha - round(100 * alpha)) > 1e-6:
        raise InputError(f"alpha is {alpha}, but it must be from 0 to 1, in hundredths.")
    return round(100 * alpha)


def train(
    words: Words, boundaries: Boundaries, alpha: float, size: int, inverted: bool = False
) -> tuple[Numbers, Numbers]:
    """Return what `merging.learn_pairs` does for `size` tokens. Threads may run it at once."""
    if size < len(ALPHABET):
        raise InputError(f"A size of {size} cannot hold the 256 bytes. Choose a larger one.")
    alphas = boundaries.known * hundredths(alpha)
    from nawah_lib.tokenizer.merging import learn_pairs  # numba is slow to import.

    return learn_pairs(words, boundaries.morph_starts, alphas, inverted, size - len(ALPHABET))


def aligned_merges(
    dictionary: Mapping[str, int], lexicon: Lexicon, alpha: float, size: int, inverted: bool = False
) -> list[Merge]:
    """Return the merges of a vocabulary of `size` tokens, the 256 bytes among them.

    `dictionary` counts byte-level pre-tokens, and `lexicon` gives plain words' morphs. Each merge
    makes one new token, and there are fewer merges if the dictionary cannot fill the size. Those of
    a smaller size are a prefix. At `alpha` 0 they are those of tokenizers' `BpeTrainer`.
    """
    words = Words.pack(dictionary)
    merged, _ = train(words, find_boundaries(words, lexicon), alpha, size, inverted)
    return BpeModel.from_pairs(merged).spelt_merges()


def pair_scores(
    dictionary: Mapping[str, int],
    lexicon: Lexicon,
    alpha: float,
    inverted: bool = False,
    after: int = 0,
) -> Counter[Merge]:
    """Return the trainer's own score for each pair of tokens, `after` so many merges.

    The first pair is the one that it merges next. At `alpha` 0 a score is a count.
    """
    from nawah_lib.tokenizer.merging import ONE, TOKENS, TOTAL

    words, size = Words.pack(dictionary), len(ALPHABET) + after
    merged, pairs = train(words, find_boundaries(words, lexicon), alpha, size, inverted)
    tokens, pairs = BpeModel.from_pairs(merged).tokens, pairs[pairs[:, TOTAL] > 0]
    scores = {}
    for pair in sorted(pairs.tolist(), key=lambda pair: (-pair[TOTAL], pair[TOKENS])):
        left, right = divmod(pair[TOKENS], 1 << 32)
        scores[tokens[left], tokens[right]] = pair[TOTAL] / ONE
    return Counter(scores)
