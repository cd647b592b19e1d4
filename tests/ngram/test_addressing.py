import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from nawah_lib.ngram import NGramLayout, canonical_token_ids, document_distance, ngram_row_indices
from nawah_lib.runs.errors import InputError

LAYOUT = NGramLayout.build([2, 3], 2, 100, 4, 2)


def config(**case):
    names = ("orders", "heads_per_order", "table_rows", "embedding_dim")
    values = {f"ngram_{name}": case[name] for name in names}
    return SimpleNamespace(**values, bos_token_id=case["bos_token_id"])


def rows_in_python(ids, layout):
    def row(t, table):
        mixed = 0
        for back in range(layout.table_orders[table]):
            token = ids[t - back] if back <= t else layout.pad_token_id
            mixed ^= token * layout.multipliers[table][back]
        return (mixed ^ mixed >> 29) % layout.table_rows[table] + sum(layout.table_rows[:table])

    return [[row(t, table) for table in range(layout.table_count)] for t in range(len(ids))]


@pytest.mark.parametrize("fused", [True, False])
def test_golden_cases_match_to_the_bit(shared, fused):
    cases = json.loads((shared / "golden/ngram/cases.json").read_text())
    assert len(cases) == 22
    for case in cases:
        layout = NGramLayout.from_config(config(**case))
        assert list(layout.table_rows) == case["expected_table_rows"]
        assert [list(row) for row in layout.multipliers] == case["expected_multipliers"]
        ids = torch.tensor(case["canonical"])
        given = {name: torch.tensor(case[name]) for name in ("distance", "history") if name in case}
        if "row_starts" in case:
            distance = document_distance(ids.flatten(), case["bos_token_id"], case["row_starts"])
            assert torch.equal(distance, given["distance"].flatten()), case["name"]
        rows = ngram_row_indices(ids, layout, fused=fused, **given)
        assert rows.dtype == torch.int64
        assert rows.tolist() == case["expected_rows"], case["name"]


def test_golden_canonical_ids_from_either_kind_of_tokenizer(shared):
    from transformers import PreTrainedTokenizerFast

    path = str(shared / "golden/ngram/tokenizer.json")
    expected = json.loads((shared / "golden/ngram/canonical_ids.json").read_text())
    for tokenizer in (Tokenizer.from_file(path), PreTrainedTokenizerFast(tokenizer_file=path)):
        assert canonical_token_ids(tokenizer, 548).tolist() == expected


def test_layout_is_pinned_without_the_golden_files():
    layout = NGramLayout.build([2, 3], 1, 7, 2, 2)
    assert (layout.table_rows, layout.table_offsets) == ((4111, 8219), (0, 4111))
    assert layout.multipliers[0] == (1263547487, 2144647325, 1091359407)
    assert (layout.total_rows, layout.memory_dim, layout.table_orders) == (12330, 4, (2, 3))


def test_canonical_ids_merge_case_spacing_and_width_only(tokenizer):
    size = tokenizer.get_vocab_size()
    canonical = canonical_token_ids(tokenizer, size + 2)

    def of(text):
        (token,) = tokenizer.encode(text).ids
        return int(canonical[token])

    assert of("The") == of(" the") == of(" THE") != of(" cat")
    assert of("2") == of("²") == of(" ２")
    assert of(" كتب") == of(" ﻛﺘﺐ")
    assert of(" ") != of("\n")
    alone = [i for i in range(size) if "\ufffd" in tokenizer.decode([i])]
    alone += [0, 1, 2, 3, 4, size, size + 1]
    assert canonical[alone].tolist() == alone
    assert torch.equal(canonical[canonical], canonical)


@pytest.mark.parametrize("seed", range(12))
def test_both_paths_equal_plain_python(seed):
    rng = np.random.default_rng(seed)
    orders = rng.integers(1, 7, rng.integers(1, 4)).tolist()
    layout = NGramLayout.build(orders, 3, int(2 ** rng.uniform(0, 33)), 2, int(rng.integers(9)))
    ids = rng.choice([0, 65535, *rng.integers(0, 65536, 60)], (2, int(rng.integers(1, 400))))
    expected = [rows_in_python(row, layout) for row in ids.tolist()]
    assert ngram_row_indices(ids.astype(np.uint16), layout).tolist() == expected
    assert ngram_row_indices(torch.tensor(ids), layout, fused=False).tolist() == expected


def test_the_fused_remainder_is_exact_at_multiples_of_the_size():
    layout = NGramLayout.build([2], 16, 1, 1, 0)
    ids = torch.randint(65536, (200_000,), generator=torch.Generator().manual_seed(0))
    rows = ngram_row_indices(ids, layout, fused=False)
    assert (rows == torch.tensor(layout.table_offsets)).sum() > 50
    assert torch.equal(ngram_row_indices(ids, layout), rows)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_rows():
    ids = torch.randint(65536, (4, 999))
    rows = ngram_row_indices(ids.cuda(), LAYOUT, distance=document_distance(ids.cuda(), 2))
    assert torch.equal(
        rows.cpu(), ngram_row_indices(ids, LAYOUT, distance=document_distance(ids, 2))
    )


@pytest.mark.parametrize("orders", [[1], [2, 3], [5, 2]])
def test_pieces_with_history_equal_the_whole(orders):
    layout, rng = NGramLayout.build(orders, 2, 50, 2, 2), np.random.default_rng(0)
    ids = torch.tensor(rng.integers(0, 6, (2, 3, 40)))
    history, pieces = torch.full((2, 3, layout.max_order - 1), 2), []
    for piece in ids.split([1, 0, 2, 17, 1, 19], dim=-1):
        pieces.append(ngram_row_indices(piece, layout, history=history))
        history = torch.cat([history, piece], -1)[..., piece.shape[-1] :]
    assert torch.equal(torch.cat(pieces, -2), ngram_row_indices(ids, layout))


def test_packed_documents_hash_as_they_do_alone():
    documents = [[7, 8], [2, 9, 9, 5], [2], [6, 7, 8], [2, 4]]
    ids = sum(documents, [])
    distance = document_distance(ids, 2, row_starts=[7])
    assert distance.tolist() == [0, 1, 0, 1, 2, 3, 0, 0, 1, 2, 0, 1]
    expected = sum((rows_in_python(document, LAYOUT) for document in documents), [])
    assert ngram_row_indices(ids, LAYOUT, distance=distance).tolist() == expected


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 5)])
@pytest.mark.parametrize("fused", [True, False])
def test_an_empty_sequence_gives_an_empty_result(shape, fused):
    ids = torch.zeros(shape, dtype=torch.int64)
    rows = ngram_row_indices(ids, LAYOUT, distance=document_distance(ids, 2, [0]), fused=fused)
    assert (rows.shape, rows.dtype) == ((*shape, 4), torch.int64)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([1, -1], {}, "negative"),
        ([1, 65536], {}, "below 65536"),
        ([1.5], {}, "integers"),
        (3, {}, "sequence"),
        ([1], {"history": [1]}, "exactly"),
        ([1], {"history": [1, 2, 3]}, "exactly"),
        ([1], {"history": [1, 70000]}, "below 65536"),
        ([1], {"history": [1, 2], "distance": [0]}, "together"),
        ([1], {"distance": [0, 1]}, "one distance"),
        ([1], {"distance": [-1]}, "negative"),
    ],
)
def test_bad_ids_are_refused(ids, options, message):
    with pytest.raises(InputError, match=message):
        ngram_row_indices(ids, LAYOUT, **options)


@pytest.mark.parametrize(
    "change",
    [
        {"orders": []},
        {"orders": [0]},
        {"orders": "23"},
        {"heads_per_order": 0},
        {"table_rows": 10**30},
        {"embedding_dim": 1.5},
        {"bos_token_id": None},
        {"bos_token_id": 65536},
    ],
)
def test_bad_layouts_are_refused_by_name(change):
    good = {"orders": [2], "heads_per_order": 1, "table_rows": 5, "embedding_dim": 2}
    with pytest.raises(InputError, match=next(iter(change))):
        NGramLayout.from_config(config(**good | {"bos_token_id": 1} | change))


def test_a_vocabulary_past_sixteen_bits_is_refused(tokenizer):
    with pytest.raises(InputError, match="vocab_size"):
        canonical_token_ids(tokenizer, 65537)
