"""BPE whose merges are steered towards morpheme boundaries or, inverted, against them.

The method is Jonas Knobloch's (github.com/jonasknobloch/mbpe).
"""

from collections.abc import Iterable, Mapping

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.dictionary import ALPHABET, Merge, Words
from nawah_lib.tokenizer.lexicon import Boundaries, Lexicon, find_boundaries, hundredths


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
    alphas = boundaries.known * hundredths(alpha)
    from nawah_lib.tokenizer.merging import learn_pairs  # numba is slow to import.

    pairs = learn_pairs(
        words.symbols, words.starts, words.counts, boundaries.cuts, alphas, inverted, size - 256
    )
    tokens = list(ALPHABET)
    for left, right in pairs:
        tokens.append(tokens[left] + tokens[right])
    return [(tokens[left], tokens[right]) for left, right in pairs]


def vocabulary(merges: Iterable[Merge]) -> list[str]:
    """Return the tokens in the order of their ids: the bytes, then what each merge makes."""
    return [*ALPHABET, *map("".join, merges)]
