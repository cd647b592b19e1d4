"""How similar a text is to each route's texts: by spelling, word by word, and as a whole.

Each of the three views gives a text a unit vector, and a route the mean of its texts' vectors.

- Spelling is TF-IDF of character n-grams, which sees through clitics, dialects and typos.
- Words are a fuzzy bag of words: for each word of the routes, the cosine of the text's nearest
  word. It finds one synonym or translation that the mean of a whole text would dilute.
- The whole text has the encoder's vector.
"""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import regex
from scipy.sparse import csr_array, issparse

from nawah_lib.evaluate.predictor import Predictor
from nawah_lib.evaluate.windows import Array

VIEWS = ("spelling", "words", "text")
_UNSEEN = regex.compile(r"[\p{Mn}\p{Cf}\u0640]")  # Vowel marks, direction marks and tatweel
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]{1,40}|\p{So}")
_ARTICLE = regex.compile(r"^(و?[بفك]?ال|لل)(?=...)")
_FINALS, _VOWELS = str.maketrans("ةى", "هي"), str.maketrans("", "", "اويaeiou")
_MOST_WORDS = 2048  # Of the routes, the commonest first; and of a text, at a time
_MOST_SCATTERED = 1024  # Examples that the within-route scatter is taken from
_SHARPNESS = 1.5  # The power of a word's cosine, which favours close matches
_PRIOR_TEXTS = 20  # A mean is shrunk towards 0, since that of a few texts is mostly their meaning.


class Encoded(NamedTuple):
    """What the views need of one text."""

    words: list[str]
    script: str  # That most words start in, such as ARABIC or LATIN
    word_vectors: list[Array]  # Of each distinct word
    vector: Array
    windows: int


def split_words(text: str) -> list[str]:
    """Return a text's words, numbers and emoji, in lower case and without vowel marks."""
    return _WORD.findall(_UNSEEN.sub("", unicodedata.normalize("NFKC", text)).lower())


def encode(encoder: Predictor, texts: Sequence[str], known: Mapping[str, Array]) -> list[Encoded]:
    """Encode texts and those of their words whose vectors are not `known`, in one call."""
    words = [split_words(text) for text in texts]
    new = [word for word in dict.fromkeys(chain.from_iterable(words)) if word not in known]
    vectors, windows = encoder.read([*texts, *new])
    vectors = _unit(vectors)
    found = dict(zip(new, vectors[len(texts) :], strict=True))
    encoded = []
    for own, vector, count in zip(words, vectors, windows, strict=False):
        each = [found[word] if word in found else known[word] for word in dict.fromkeys(own)]
        encoded.append(Encoded(own, _script(own), each, vector, count))
    return encoded


def _script(words: Sequence[str]) -> str:
    names = [unicodedata.name(word[0], "").partition(" ")[0] for word in words if word[0].isalpha()]
    return max(dict.fromkeys(names), key=names.count, default="")


@lru_cache(2**14)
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
    return Counter(chain.from_iterable(map(_ngrams, text.words)))


def _unit(vectors: Array) -> Array:
    return vectors / np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True) + 1e-12)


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

        words = Counter(word for text in examples for word in dict.fromkeys(text.words))
        self.word_vectors: dict[str, Array] = {}
        for text in examples:
            self.word_vectors.update(zip(dict.fromkeys(text.words), text.word_vectors, strict=True))
        common = dict(words.most_common(_MOST_WORDS))
        self._word_idf = _idf([*common.values()], len(examples))
        table = np.array([self.word_vectors[word] for word in common], np.float32)
        table = table.reshape(len(common), len(examples[0].vector))
        counts = np.array([*common.values()], np.float32)
        self._word_centre = counts @ table / (counts.sum() + 10 * _PRIOR_TEXTS)
        self._table = _unit(table - self._word_centre)

        bags, vectors = self._fuzzy_bags(examples)[0], np.array([text.vector for text in examples])
        self._centres = _centre(bags), _centre(vectors)
        self._templates = [_templates(features, routes) for features in self._features(examples)]

    def scores(self, texts: Sequence[Encoded]) -> Array:
        """Return the (texts, routes, views) similarities, which are at most 1."""
        views = zip(self._features(texts), self._templates, strict=True)
        return np.stack([features @ templates for features, templates in views], axis=-1)

    def _features(self, texts: Sequence[Encoded]) -> tuple[csr_array, Array, Array]:
        (bags, matched), vectors = self._fuzzy_bags(texts), [text.vector for text in texts]
        bags, vectors = _unit(bags - self._centres[0]), _unit(vectors - self._centres[1])
        return self._spellings(texts), matched * bags, vectors

    def _spellings(self, texts: Sequence[Encoded]) -> csr_array:
        """Return the texts' TF-IDF. The last column, which is 0 in the examples, has the unseen."""
        ids, weights, unseen = [], [], repeat(len(self._ngram_ids))
        for counts in map(_count_ngrams, texts):
            ids.append(np.fromiter(map(self._ngram_ids.get, counts, unseen), np.int64))
            frequencies = np.fromiter(counts.values(), np.float32)
            weights.append(_unit((1 + np.log(frequencies)) * self._ngram_idf[ids[-1]]))
        parts = np.concatenate(weights), np.concatenate(ids), np.cumsum([0, *map(len, ids)])
        return csr_array(parts, shape=(len(texts), len(self._ngram_idf)))

    def _fuzzy_bags(self, texts: Sequence[Encoded]) -> tuple[Array, Array]:
        """Return each text's unit vector, and the share of it that is not of unmatched words."""
        bags = np.zeros((len(texts), len(self._word_idf)), np.float32)
        for bag, text in zip(bags, texts, strict=True):
            for start in range(0, len(text.word_vectors), _MOST_WORDS):
                vectors = np.array(text.word_vectors[start : start + _MOST_WORDS])
                cosines = _unit(vectors - self._word_centre) @ self._table.T
                np.maximum(bag[:-1], cosines.max(axis=0), out=bag[:-1])
                bag[-1] += (1 - cosines.max(axis=1, initial=0) ** (2 * _SHARPNESS)).sum()
        bags[:, :-1] **= _SHARPNESS
        bags[:, -1] = np.sqrt(bags[:, -1].clip(min=0))
        bags = _unit(bags * self._word_idf)[:, :-1]
        return _unit(bags), np.linalg.norm(bags, axis=1, keepdims=True)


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
