"""What the addressing does to real text: which tokens merge, and how often n-grams collide."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nawah_lib.ngram.addressing import document_distance, ngram_context, ngram_row_indices
from nawah_lib.ngram.layout import NGramLayout
from nawah_lib.tokenizer.folder import decode_each

Ids = NDArray[np.int64]


def count_merges(samples: Mapping[str, Ids], canonical: Ids) -> pd.DataFrame:
    """Count the ids before and after merging: in each language's text, and in the vocabulary."""
    used = {language: np.unique(ids) for language, ids in samples.items()}
    rows = [
        (name, len(ids), len(np.unique(canonical[ids])))
        for name, ids in [*used.items(), ("vocabulary", np.arange(len(canonical)))]
    ]
    table = pd.DataFrame(rows, columns=["language", "ids", "canonical_ids"])
    return table.assign(share_saved=1 - table.canonical_ids / table.ids)


def merged_tokens(samples: Mapping[str, Ids], canonical: Ids, tokenizer: Tokenizer) -> pd.DataFrame:
    """List, for each language, the ten groups of word tokens whose rarer forms occur most often."""
    rows = []
    for language, sample in samples.items():
        forms = pd.Series(sample).value_counts().rename_axis("id").reset_index()
        forms["text"] = [one.replace(" ", "␣") for one in decode_each(tokenizer, forms.id)]
        words = forms[[any(map(str.isalpha, text)) for text in forms.text]]
        groups = words.groupby(canonical[words.id])
        merged = groups["count"].sum() - groups["count"].max()
        for group, count in merged[merged > 0].nlargest(10).items():
            rows.append((language, group, " | ".join(groups.get_group(group).text), count))
    return pd.DataFrame(rows, columns=["language", "canonical_id", "tokens", "merged_occurrences"])


def count_collisions(ids: Ids, layouts: Sequence[NGramLayout]) -> pd.DataFrame:
    """Measure the share of distinct n-grams in `ids` (canonical) that share a row with another.

    `collided` is the mean over an order's heads. `collided_in_all_heads` counts n-grams that
    share every one of their rows with the same other n-gram, and so cannot be told from it.
    The `ideal` columns are what independent uniform hashes would give. The layouts may differ
    only in their sizes.
    """
    first, tokens = layouts[0], torch.from_numpy(ids)
    distance = document_distance(tokens, first.pad_token_id)
    context = ngram_context(tokens, first, distance, None).numpy()
    distinct = {n: ~pd.DataFrame(context[:n].T).duplicated().to_numpy() for n in first.orders}
    rows = []
    for layout in layouts:
        found, heads = ngram_row_indices(tokens, layout, distance=distance), layout.heads_per_order
        for number, order in enumerate(layout.orders):
            tables = slice(number * heads, (number + 1) * heads)
            sizes = np.array(layout.table_rows[tables], dtype=np.float64)
            by_head = pd.DataFrame(found.numpy()[distinct[order], tables])
            count, shared = len(by_head), partial(by_head.duplicated, keep=False)
            rows.append(
                {
                    "order": order,
                    "table_rows": round(sizes.mean()),
                    "ngrams": count,
                    "collided": np.mean([shared(head).mean() for head in range(heads)]),
                    "ideal": _ideal(count, 1 / sizes).mean(),
                    "collided_in_all_heads": shared().mean(),
                    "ideal_in_all_heads": _ideal(count, np.prod(1 / sizes)),
                }
            )
    return pd.DataFrame(rows).sort_values(["order", "table_rows"], ignore_index=True)


def _ideal(count: int, probability: NDArray[np.float64] | np.floating) -> NDArray[np.float64]:
    """The probability that at least one of the other `count - 1` n-grams lands on a given one."""
    return -np.expm1((count - 1) * np.log1p(-probability))
