"""Sample a local corpus throughout, where a tokenizer needs only a part of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, compress

import numpy as np

from nawah_lib.corpus.options import MIB, ReadOptions
from nawah_lib.corpus.read import no_documents, span_documents
from nawah_lib.corpus.spans import Span, divide, survey
from nawah_lib.tokenizer.sampling import count_words

# Of a larger corpus, evenly spaced spans are read: about this much, and at least so many.
_BYTES_PER_WORD, _LEAST_BYTES, _LEAST_SPANS = 32, 256 * MIB, 16
_SPAN_BYTES = 4 * MIB


class Census:
    """The sizes of a local corpus's documents. Making one reads the corpus, or spans of it."""

    def __init__(self, files: Sequence[str], options: ReadOptions, max_words: int) -> None:
        spans = [survey(file, options) for file in files]
        total = sum(span.text_size for span in spans)
        if (share := max(_BYTES_PER_WORD * max_words, _LEAST_BYTES) / max(total, 1)) < 1:
            spans = [part for span in spans for part in divide(span, options, _SPAN_BYTES)]
        count = min(max(round(share * len(spans)), _LEAST_SPANS), len(spans))
        counted = np.zeros(len(spans), bool)
        counted[np.linspace(0, len(spans) - 1, count).round().astype(int)] = True
        self._spans, self._others = [*compress(spans, counted)], [*compress(spans, ~counted)]
        self._options, self.drops = options, Counter[str]()
        self._sizes = np.fromiter(map(count_words, self._read(self._spans, self.drops)), np.int64)
        if not len(self._sizes):
            raise no_documents(files, self.drops)
        read = sum(span.text_size for span in self._spans) / total if self._others else 1
        self.words = round(int(self._sizes.sum()) / read)
        """The corpus's words; an estimate if only spans of it were read."""

    def _read(self, spans: Sequence[Span], drops: Counter[str]) -> Iterator[str]:
        return (
            one.decode() for span in spans for one in span_documents(span, self._options, drops)
        )

    def sample(self, stops: Sequence[int], seed: int, drops: Counter[str]) -> Iterator[str]:
        """Yield all documents, so that those up to each of `stops`, in words, are a random sample.

        A document longer than the first stop comes last. `drops` counts what is left out of the
        spans that were not read before.
        """
        order = np.random.default_rng(seed).permutation(np.flatnonzero(self._sizes <= stops[0]))
        passes = np.full(len(self._sizes), len(stops))  # Which reading yields each document
        passes[order] = np.searchsorted(sorted(stops), np.cumsum(self._sizes[order]))
        flags = (passes == one for one in np.unique(passes))
        counted = (compress(self._read(self._spans, Counter()), own) for own in flags)
        return chain(chain.from_iterable(counted), self._read(self._others, drops))
