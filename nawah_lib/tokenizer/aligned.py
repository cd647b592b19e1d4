"""BPE whose merges are steered towards morpheme boundaries or, inverted, against them.

The method is Jonas Knobloch's (github.com/jonasknobloch/mbpe).
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.dictionary import ALPHABET, Merge, Words
from nawah_lib.tokenizer.lexicon import Boundaries, Lexicon, find_boundaries


def hundredths(alpha: float) -> int:
    """Return alpha as the trainer takes it, refusing one that it could only round."""
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha is {alpha}, but it must be from 0 to 1.")
    if abs(100 * alpha - round(100 * alpha)) > 1e-6:
        raise InputError(f"alpha is {alpha}, but it must be in hundredths, such as {alpha:.2f}.")
    return round(100 * alpha)


def aligned_merges(
    dictionary: Mapping[str, int], lexicon: Lexicon, alpha: float, size: int, inverted: bool = False
) -> list[Merge]:
    """Return the merges of a vocabulary of `size` tokens, the 256 bytes among them.

    `dictionary` counts byte-level pre-tokens, and `lexicon` gives plain words' morphs. Each merge
    makes one new token, and there are fewer merges if the dictionary cannot fill the size. Those of
    a smaller size are a prefix. At `alpha` 0 they are those of tokenizers' `BpeTrainer`.
    """
    words = Words.pack(dictionary)
    return train(words, find_boundaries(words, lexicon), alpha, size, inverted)


def train(
    words: Words, boundaries: Boundaries, alpha: float, size: int, inverted: bool = False
) -> list[Merge]:
    """Like `aligned_merges`, for many trainings on one dictionary. Threads may run it at once."""
    if size < len(ALPHABET):
        raise InputError(f"A size of {size} cannot hold the 256 bytes. Choose a larger one.")
    return _learn(words, boundaries, alpha, size - len(ALPHABET), inverted)[0]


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

    words = Words.pack(dictionary)
    merges, pairs = _learn(words, find_boundaries(words, lexicon), alpha, after, inverted)
    tokens, scores = vocabulary(merges), {}
    pairs = pairs[pairs[:, TOTAL] > 0]
    for pair in pairs[np.lexsort([pairs[:, TOKENS], -pairs[:, TOTAL]])].tolist():
        left, right = divmod(pair[TOKENS], 1 << 32)
        scores[tokens[left], tokens[right]] = pair[TOTAL] / ONE
    return Counter(scores)


def _learn(
    words: Words, boundaries: Boundaries, alpha: float, merges: int, inverted: bool
) -> tuple[list[Merge], NDArray[np.int64]]:
    alphas = boundaries.known * hundredths(alpha)
    from nawah_lib.tokenizer.merging import learn_pairs  # numba is slow to import.

    learnt, pairs = learn_pairs(
        words.symbols, words.starts, words.counts, boundaries.cuts, alphas, inverted, merges
    )
    tokens = list(ALPHABET)
    for left, right in learnt:
        tokens.append(tokens[left] + tokens[right])
    return [(tokens[left], tokens[right]) for left, right in learnt], pairs


def vocabulary(merges: Iterable[Merge]) -> list[str]:
    """Return the tokens in the order of their ids: the bytes, then what each merge makes."""
    return [*ALPHABET, *map("".join, merges)]
