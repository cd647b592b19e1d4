"""How similar a text is to each route's texts: by spelling, word by word, and as a whole.

Each of the three views gives a text a unit vector, and a route the mean of its texts' vectors.

- Spelling is TF-IDF of character n-grams, which sees through clitics, dialects and typos.
- Words are a fuzzy bag of words: for each word of the routes, the cosine of the text's nearest
  word. It finds one synonym or translation that the mean of a whole text would dilute.
- The whole text has the encoder's vector.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat, starmap
from typing import Any, NamedTuple

import numpy as np
import regex
from scipy.sparse import csr_array, issparse

from nawah_lib.evaluate.predictor import Predictor
from nawah_lib.evaluate.windows import UNSEEN, Array, passages

VIEWS = ("spelling", "words", "text")
_UNSEEN = regex.compile(f"[{UNSEEN}]")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]{1,40}|\p{So}")
_ARTICLE = regex.compile(r"^(و?[بفك]?ال|لل)(?=...)")
_FINALS, _VOWELS = str.maketrans("ةى", "هي"), str.maketrans("", "", "اويaeiou")
_MOST_WORDS = 1024  # Of the routes' words, the commonest are the fuzzy bag's features.
_CACHED_WORDS = 2**13
_MOST_SCATTERED = 1024  # Examples that the within-route scatter is taken from
_SHARPNESS = 1.5  # The power of a word's cosine, which favours close matches
_PRIOR_TEXTS = 20  # A mean is shrunk towards 0, since that of a few texts is mostly their meaning.


class Encoded(NamedTuple):
    """What the views need of one text."""

    words: Counter[str]
    script: str  # That most words start in, such as ARABIC or LATIN
    word_vectors: dict[str, Array]
    vector: Array
    windows: int


def split_words(text: str) -> Iterator[str]:
    """Yield a text's words, numbers and emoji, in lower case and without vowel marks."""
    for passage in passages(text):  # A long text is never held as a list of words.
        yield from _WORD.findall(_UNSEEN.sub("", unicodedata.normalize("NFKC", passage)).lower())


def encode(encoder: Predictor, texts: Sequence[str], known: dict[str, Array]) -> list[Encoded]:
    """Encode texts, and their words in the same call. `known` caches some words' vectors."""
    words = [Counter(split_words(text)) for text in texts]
    new = [word for word in dict.fromkeys(chain.from_iterable(words)) if word not in known]
    vectors, windows = encoder.read([*texts, *new])
    vectors = _unit(vectors)
    found = dict(zip(new, vectors[len(texts) :], strict=True))
    known |= {word: found[word].copy() for word in new[: max(0, _CACHED_WORDS - len(known))]}
    return [
        Encoded(own, _script(own), {w: found[w] if w in found else known[w] for w in own}, *more)
        for own, *more in zip(words, vectors, windows, strict=False)
    ]


def _script(words: Iterable[str]) -> str:
    names = [unicodedata.name(word[0], "").partition(" ")[0] for word in words if word[0].isalpha()]
    return max(dict.fromkeys(names), key=names.count, default="")


@lru_cache(_CACHED_WORDS)
def _ngrams(word: str) -> list[str]:
    """Return a word's 2- to 4-grams, and the 2- and 3-grams of its consonants: nearly its root."""
    plain = _UNSEEN.sub("", unicodedata.normalize("NFKD", word))  # Also drops a hamza
    stem = _ARTICLE.sub("", plain.translate(_FINALS))
    forms = (f" {stem} ", (2, 3, 4), ""), (f" {stem.translate(_VOWELS)} ", (2, 3), "#")
    return [
        mark + form[start : start + size]
        for form, sizes, mark in forms
        for size in sizes
        for start in range(len(form) - size + 1)
    ]


def _count_ngrams(text: Encoded) -> Counter[str]:
    return Counter(chain.from_iterable(map(_ngrams, text.words.elements())))


def _unit(vectors: Array) -> Array:
    return vectors / np.sqrt(np.vecdot(vectors, vectors)[..., None] + 1e-12)


def _idf(frequencies: Sequence[int], texts: int) -> Array:
    """Return the square root of each term's IDF, and last that of a term that no text has."""
    return np.sqrt(1 + np.log((1 + texts) / (1 + np.array([*frequencies, 0])))).astype(np.float32)


def _centre(vectors: Array) -> Array:
    return vectors.sum(axis=0) / (len(vectors) + _PRIOR_TEXTS)


class Similarity:
    """The three views, as learnt from some examples. `routes` has the number of each one's route.

    N-grams and words that the examples lack count in a text's norm. So they lower all of its
    scores, and a text that is about something else scores low.
    """

    def __init__(self, examples: Sequence[Encoded], routes: Array) -> None:
        ngrams = Counter(chain.from_iterable(map(_count_ngrams, examples)))
        self._ngram_ids = {ngram: number for number, ngram in enumerate(ngrams)}
        self._ngram_idf = _idf([*ngrams.values()], len(examples))

        words = Counter(word for text in examples for word in text.word_vectors)
        vectors = {word: one for text in examples for word, one in text.word_vectors.items()}
        common = dict(words.most_common(_MOST_WORDS))
        self._word_idf = _idf([*common.values()], len(examples))
        table = np.array([vectors[word] for word in common], np.float32)
        table = table.reshape(len(common), len(examples[0].vector))
        counts = np.array([*common.values()], np.float32)
        self._word_centre = counts @ table / (counts.sum() + 10 * _PRIOR_TEXTS)
        self._table = _unit(table - self._word_centre)
        self._matches: dict[str, tuple[Array, float]] = {}

        ids, weights = zip(*map(self._spelling, examples), strict=True)
        parts = np.concatenate(weights), np.concatenate(ids), np.cumsum([0, *map(len, ids)])
        spellings = csr_array(parts, shape=(len(examples), len(self._ngram_idf)))
        bags, matched = self._fuzzy_bags(examples)
        wholes = np.array([text.vector for text in examples])
        self._centres = _centre(bags), _centre(wholes)
        views = spellings, *self._centred(bags, matched, wholes)
        self._templates = [_templates(features, routes) for features in views]

    def scores(self, texts: Sequence[Encoded]) -> Array:
        """Return the (views, texts, routes) similarities, which are at most 1."""
        of_ngrams, of_bags, of_wholes = self._templates
        bags, wholes = self._centred(*self._fuzzy_bags(texts), [text.vector for text in texts])
        spelt = [weights @ of_ngrams.take(ids, 0) for ids, weights in map(self._spelling, texts)]
        return np.array([spelt, bags @ of_bags, wholes @ of_wholes])

    def _centred(self, bags: Array, matched: Array, wholes: Any) -> tuple[Array, Array]:
        return matched * _unit(bags - self._centres[0]), _unit(wholes - self._centres[1])

    def _spelling(self, text: Encoded) -> tuple[Array, Array]:
        """Return the ids of a text's n-grams that the examples have, and their TF-IDF."""
        counts, unseen = _count_ngrams(text), len(self._ngram_ids)
        ids = np.fromiter(map(self._ngram_ids.get, counts, repeat(unseen)), np.int64)
        weights = (1 + np.log(np.fromiter(counts.values(), np.float32))) * self._ngram_idf[ids]
        return ids[seen := ids < unseen], _unit(weights)[seen]

    def _match(self, word: str, vector: Array) -> tuple[Array, float]:
        """Return how well a word matches each of the table's, and its unmatched share, squared."""
        if (found := self._matches.get(word)) is None:
            each = (self._table @ _unit(vector - self._word_centre)).clip(0, 1) ** _SHARPNESS
            found = each * self._word_idf[:-1], 1 - float(each.max(initial=0)) ** 2
            if len(self._matches) < _CACHED_WORDS:
                self._matches[word] = found
        return found

    def _fuzzy_bags(self, texts: Sequence[Encoded]) -> tuple[Array, Array]:
        """Return each text's unit vector, and the share of its norm that is of matched words."""
        bags = np.zeros((len(texts), len(self._table)), np.float32)
        unmatched = np.zeros((len(texts), 1), np.float32)
        for number, (bag, text) in enumerate(zip(bags, texts, strict=True)):
            rest = 0.0
            for each, own in starmap(self._match, text.word_vectors.items()):
                np.maximum(bag, each, out=bag)
                rest += own
            unmatched[number] = rest * self._word_idf[-1] ** 2
        squares = np.vecdot(bags, bags)[:, None] + 1e-12
        return bags / np.sqrt(squares), np.sqrt(squares / (squares + unmatched))


def ranks(routes: Array) -> Array:
    """Number each route's examples from 0. `routes` is sorted."""
    return np.arange(len(routes)) - np.searchsorted(routes, routes)


def _templates(features: Any, routes: Array) -> Array:
    """Return the (features, routes) weights that give a vector's cosine with each route's mean.

    As in linear discriminant analysis, the means are whitened by the scatter within routes, plus
    the identity. So what varies among one route's examples, such as a greeting, counts for less.
    """

    def dense(product: Any) -> Array:
        return product.toarray() if issparse(product) else product

    members = csr_array((np.ones(len(routes), np.float32), (routes, np.arange(len(routes)))))
    means = dense(members @ features).T / members.sum(axis=1)
    some = np.argsort(ranks(routes), kind="stable")[:_MOST_SCATTERED]
    sample, identity = features[some], np.eye(len(some), dtype=np.float32)
    together = (routes[some, None] == routes[some]).astype(np.float32)
    centring = identity - together / together.sum(axis=1)
    # By Woodbury's identity, as there are fewer examples than features.
    gram = centring @ dense(sample @ sample.T) @ centring
    along = np.linalg.solve(gram + identity, centring @ (sample @ means))
    whitened = means - sample.T @ (centring @ along)
    return np.ascontiguousarray(whitened / np.sqrt((whitened * means).sum(axis=0) + 1e-12))
