import gzip
import json
import tracemalloc
from inspect import getgeneratorstate
from itertools import chain

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from nawah_lib.bins import encoder, executors, pieces
from nawah_lib.bins.encode import encode_corpora
from nawah_lib.bins.index import read_index
from nawah_lib.bins.joining import DigestSet
from nawah_lib.corpus import text
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.bpe import arabic_normalizer, assemble
from nawah_lib.tokenizer.folder import SPECIAL_TOKENS, save_tokenizer
from tests.bins.encoding_runs import encode, expected, make_tokenizer, merges
from tests.bins.megatron_oracle import build, read
from tests.corpus.files import (
    LONG_TEXTS,
    TEXT_WRITERS,
    jsonl,
    parquet,
    random_texts,
    serve,
    write,
)

TEXTS = random_texts(200)
BOS, EOS = 1, 2


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def sequences(folder):
    return [sequence for (sequence,) in read(folder / "x")]


@pytest.mark.parametrize(("asked", "engine"), [("auto", "gigatoken"), ("tokenizers",) * 2])
def test_the_files_are_those_of_tokenizers_and_megatrons_builder(
    tmp_path, tokenizer, asked, engine
):
    # An empty first document, a lone U+200D, U+2028 and special tokens as text are among these.
    corpus = write(tmp_path / "a.jsonl", jsonl(["", *LONG_TEXTS, *TEXTS]))
    encoded, files = encode(tmp_path / "out", tokenizer, corpus, encoder=asked)
    ids = expected(tokenizer, [*LONG_TEXTS, *TEXTS])
    build(tmp_path / "theirs", [[row] for row in ids])
    assert files == [(tmp_path / f"theirs.{suffix}").read_bytes() for suffix in ("bin", "idx")]
    assert sequences(tmp_path / "out") == ids
    assert all(row[0] == BOS and row[-1] == EOS and min(row[1:-1]) > 4 for row in ids)
    assert (encoded.encoder.engine, encoded.stats["x"].drops) == (engine, {"empty": 1})


def test_the_bytes_depend_on_neither_format_nor_workers_nor_pieces(tmp_path, tokenizer):
    corpora = [write(tmp_path / f"a.{name}", to(TEXTS)) for name, to in TEXT_WRITERS.items()]
    corpora += [
        write(tmp_path / "a.parquet", parquet(TEXTS, rows=16)),
        write(tmp_path / "b.jsonl.gz", gzip.compress(jsonl(TEXTS).encode("utf-16"))),
        [write(tmp_path / "many" / f"{n:03d}.txt", one) for n, one in enumerate(TEXTS)],
    ]
    _, wanted = encode(tmp_path / "out", tokenizer, corpora[0], workers=1, piece_mb=4)
    with serve({"/a.jsonl": jsonl(TEXTS).encode()}) as (address, _):
        for n, corpus in enumerate([*corpora, address + "/a.jsonl"]):
            encoded, files = encode(tmp_path / "out", tokenizer, corpus, workers=1 + n % 4)
            assert files == wanted
            assert encoded.pieces > 8


def test_workers_share_one_file_and_none_reads_it_all(tmp_path, tokenizer, monkeypatch):
    texts, encoded, sizes = random_texts(2000), [], []
    whole_lines = text.whole_lines

    def measured(*span):
        found = list(whole_lines(*span))
        sizes.append(sum(map(len, found)))
        return iter(found)

    monkeypatch.setattr(text, "whole_lines", measured)
    monkeypatch.setattr(
        pieces, "encode", lambda s, t, c: encoded.extend(t) or encoder.encode(s, t, c)
    )
    corpus = write(tmp_path / "a.jsonl", jsonl(texts))
    encode(tmp_path / "out", tokenizer, corpus, workers=4, piece_mb=0.02)
    assert sorted(encoded) == sorted(one.encode() for one in texts)
    assert sum(sizes) == len(jsonl(texts).encode()) > 10 * max(sizes)


def test_max_tokens_is_exact_and_every_document_stays_framed(tmp_path, tokenizer):
    corpus = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    ids = expected(tokenizer, TEXTS)
    stream, ends = list(chain(*ids)), np.cumsum([len(row) for row in ids])
    across_pieces = ends[:20] + 1
    for limit in [2, 3, *range(ends[0] - 1, ends[0] + 4), *across_pieces, ends[-1]]:
        encode(tmp_path / "out", tokenizer, corpus, max_tokens=int(limit), sampling="start")
        found = sequences(tmp_path / "out")
        assert sum(map(len, found)) == limit
        assert all(row[0] == BOS and row[-1] == EOS and len(row) >= 2 for row in found)
        same = limit - (3 if limit - 1 in ends else 1)
        assert list(chain(*found))[:same] == stream[:same]
    encode(tmp_path / "out", tokenizer, corpus, max_tokens=10**12)
    assert sequences(tmp_path / "out") == ids


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_max_tokens_spares_the_rest_of_the_corpus_and_its_faults(tmp_path, tokenizer, name):
    data = (jsonl(TEXTS[:12]) + "broken\n" + jsonl(TEXTS * 20)).encode()
    corpus = write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    limit = sum(map(len, expected(tokenizer, TEXTS[:12])))
    encoded, _ = encode(tmp_path / "out", tokenizer, corpus, max_tokens=limit, sampling="start")
    assert not encoded.stats["x"].drops and encoded.stats["x"].corpus_bytes is None
    with pytest.raises(InputError, match="line 13"):
        encode(tmp_path / "out", tokenizer, corpus, max_tokens=limit + 1, sampling="start")
    with pytest.raises(InputError, match="line 13"):  # A sample reads it all.
        encode(tmp_path / "out", tokenizer, corpus, max_tokens=2)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_every_language_stops_its_workers_at_max_tokens(tmp_path, tokenizer, workers):
    data = jsonl(TEXTS * 100).encode()
    files = [str(write(tmp_path / f"{n}.jsonl.gz", gzip.compress(data, 1))) for n in range(3)]
    options = {"max_tokens": 500, "piece_bytes": 2000, "workers": workers, "spread": False}
    corpora = dict.fromkeys("abc", files)
    encoded = encode_corpora(corpora, ReadOptions(), tokenizer, tmp_path, tmp_path, **options)
    assert [read_index(tmp_path / name).tokens for name in corpora] == [500] * 3
    assert encoded.pieces < len(data) / 2000  # Fewer than one of the nine files makes


@pytest.mark.parametrize("deduplicate", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_max_tokens_samples_a_local_file_throughout_and_counts_the_rest(
    tmp_path, tokenizer, name, deduplicate
):
    texts = random_texts(1000)
    rows = [*texts, "", *texts[::10]]
    data = parquet(rows, rows=50) if name.endswith("parquet") else jsonl(rows).encode()
    corpus = write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    places = {tuple(row): n for n, row in enumerate(expected(tokenizer, texts))}
    limit = sum(map(len, places)) // 5
    values = {"max_tokens": limit, "deduplicate": deduplicate, "piece_mb": 0.02}
    encoded, _ = encode(tmp_path / "out", tokenizer, corpus, workers=3, **values)
    found, stats = sequences(tmp_path / "out"), encoded.stats["x"]
    taken = [places[tuple(row)] for row in found[:-2]]  # The end may be truncated.
    assert sum(map(len, found)) == limit
    assert np.histogram(taken, 5, (0, 1000))[0].min() > 0.6 * len(taken) / 5
    assert taken == sorted(set(taken)) or not deduplicate
    assert len(found) + stats.drops.total() == len(rows) and stats.drops["empty"] == 1
    assert stats.text_bytes / stats.corpus_bytes == pytest.approx(0.2 / 1.1, rel=0.1)


def test_a_sample_depends_on_no_estimate_and_little_else_is_encoded(
    tmp_path, tokenizer, monkeypatch
):
    texts, encoded = random_texts(1000), []
    monkeypatch.setattr(
        pieces, "encode", lambda s, t, c: encoded.extend(t) or encoder.encode(s, t, c)
    )
    plain = write(tmp_path / "a.jsonl", jsonl(texts))
    # With so much beside its text, the first share of this one is far too small.
    padded = "\n".join(json.dumps({"text": one, "html": "x" * 3000}) for one in texts)
    corpora = [plain, write(tmp_path / "b.jsonl", padded)]
    first, second = (
        encode(tmp_path / "out", tokenizer, corpus, max_tokens=3000, workers=n, piece_mb=n / 50)
        for n, corpus in enumerate(corpora, 1)
    )
    assert first[1] == second[1] and first[0].stats["x"].drops == second[0].stats["x"].drops
    assert len({path.name.split("-")[0] for path in tmp_path.rglob("*.piece")}) > 1
    assert len(encoded) < len(texts)


def test_a_remote_corpus_is_read_from_its_start(tmp_path, tokenizer):
    ids = expected(tokenizer, TEXTS[:12])
    with serve({"/a.jsonl": jsonl(TEXTS).encode()}) as (address, _):
        encode(tmp_path / "out", tokenizer, address + "/a.jsonl", max_tokens=sum(map(len, ids)))
    assert sequences(tmp_path / "out") == ids


def test_no_task_outlives_a_run_that_fails(tmp_path, tokenizer, monkeypatch):
    """A task that the garbage collector closed later would start Ray again."""
    tasks = []

    def remembered(*task):
        tasks.append(pieces.encode_partition(*task))
        return tasks[-1]

    monkeypatch.setattr(executors, "encode_partition", remembered)
    corpus = [write(tmp_path / "a.jsonl", jsonl(TEXTS[:20]) + "{\n")]
    corpus.append(write(tmp_path / "b.jsonl.gz", gzip.compress(jsonl(TEXTS * 20).encode())))
    with pytest.raises(InputError, match="line 21"):
        encode(tmp_path / "out", tokenizer, corpus, workers=4)
    assert tasks and {getgeneratorstate(task) for task in tasks} == {"GEN_CLOSED"}


def test_a_fault_deep_in_a_divided_file_has_its_true_line(tmp_path, tokenizer, capsys):
    rows = jsonl(TEXTS).splitlines()
    rows[150], rows[190], rows[170] = "{", "}", r'{"text": "\ud800"}'
    corpus = write(tmp_path / "a.jsonl", "\r\n".join(rows))
    with pytest.raises(InputError, match="a.jsonl, line 151: not valid JSON"):
        encode(tmp_path / "out", tokenizer, corpus, workers=3)
    encoded, _ = encode(tmp_path / "out", tokenizer, corpus, workers=3, on_error="skip")
    assert encoded.stats["x"].drops == {"broken": 2, "bad_encoding": 1}
    assert "a.jsonl, line 171: the text holds a lone surrogate" in capsys.readouterr().err
    kept = [one for n, one in enumerate(TEXTS) if n not in (150, 170, 190)]
    assert sequences(tmp_path / "out") == expected(tokenizer, kept)


@pytest.mark.parametrize("max_tokens", [0, 2000])
def test_duplicates_go_and_first_copies_stay(tmp_path, tokenizer, max_tokens):
    texts = [TEXTS[n] for n in np.random.default_rng(0).integers(0, 100, 600)]
    corpus = write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(texts).encode()))
    clean = write(tmp_path / "b.jsonl", jsonl(dict.fromkeys(texts)))
    values = {"max_tokens": max_tokens, "sampling": "start"}
    encoded, files = encode(tmp_path / "out", tokenizer, corpus, **values)
    assert files == encode(tmp_path / "out", tokenizer, clean, deduplicate=False, **values)[1]
    tally = encoded.stats["x"]
    last = list(dict.fromkeys(texts))[len(tally.lengths) - 1]
    records = texts.index(last) + 1 if max_tokens else len(texts)
    assert tally.drops == {"duplicate": records - len(tally.lengths)}


def test_copies_with_other_line_ends_or_outer_whitespace_are_duplicates(tmp_path, tokenizer):
    copies = ["a b\r\nc\r\n", "a b\nc", "a b\rc", " \n\ta b\nc ", "\u00a0a b\nc\u3000"]
    others = ["a b c", "a  b\nc", "A b\nc", "a b\n\nc"]
    corpus = write(tmp_path / "a.jsonl", jsonl([*copies, *others]))
    encoded, _ = encode(tmp_path / "out", tokenizer, corpus, deduplicate=True)
    assert sequences(tmp_path / "out") == expected(tokenizer, [copies[0], *others])
    assert encoded.stats["x"].drops == {"duplicate": 4}


def test_the_digest_set_is_a_set():
    rng, seen, oracle = np.random.default_rng(0), DigestSet(), set()
    for size in rng.integers(0, 60, 80):
        digests = np.zeros((size, 16), np.uint8)  # Zeros at the end, which NumPy's strings drop
        digests[:, [0, 7, 15]] = rng.integers(0, 9, (size, 3))
        wanted = [row not in oracle and not oracle.add(row) for row in map(bytes, digests)]
        assert seen.add(digests.ravel()).tolist() == wanted


def test_memory_does_not_grow_with_the_corpus(tmp_path, tokenizer):
    peaks = []
    for copies in (1, 4, 40):
        corpus = write(tmp_path / "a.txt", (" ".join(TEXTS) + "\n") * 20 * copies)
        tracemalloc.start()
        out = tmp_path / str(copies)
        values = {"workers": 1, "piece_bytes": 1 << 18, "deduplicate": False}
        encode_corpora({"x": [corpus]}, ReadOptions(), tokenizer, out, out, **values)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_gigatoken_starts_afresh_so_that_its_memory_of_words_is_bounded(tokenizer, monkeypatch):
    spec, _ = encoder.choose_encoder(tokenizer, [])
    monkeypatch.setattr(encoder, "RESTART_AFTER", 100)
    engines = []
    for _ in range(4):
        assert (
            encoder.encode(spec, [b"the " * 15])[0].tolist()
            == expected(tokenizer, ["the " * 15])[0]
        )
        engines.append(encoder._local.engine)
    assert 2 <= len(set(engines)) < 4


def test_gigatoken_matches_tokenizers_on_random_unicode(tokenizer):
    rng = np.random.default_rng(0)
    pool = [*map(chr, [*range(0x700), *range(0x2000, 0x2070), *range(0xFB50, 0xFF00)]), *" " * 500]
    texts = ["".join(pool[n] for n in rng.integers(0, len(pool), 40)) for _ in range(500)]
    spec, _ = encoder.choose_encoder(tokenizer, [])
    tokens, _ = encoder.encode(spec, [one.encode() for one in texts])
    assert spec.engine == "gigatoken"
    assert tokens.tolist() == list(chain(*expected(tokenizer, texts)))


def test_the_tokenizers_normaliser_applies_on_the_fast_path(tmp_path):
    folder = make_tokenizer(tmp_path / "tokenizer", arabic_normalizer())
    corpus = write(tmp_path / "a.jsonl", jsonl(["وَقَالَ الـــولد ﻻ\u200f", "ــَـ", "وقال الولد لا"]))
    encoded, _ = encode(tmp_path / "out", folder, corpus)
    assert sequences(tmp_path / "out") == expected(folder, ["وقال الولد لا"]) * 2
    assert (encoded.encoder.engine, encoded.stats["x"].drops) == ("gigatoken", {"empty": 1})


def test_tokenizers_takes_over_where_gigatoken_cannot_or_differs(tmp_path, tokenizer, capsys):
    unknown = assemble(merges())
    unknown.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex("..."), "isolated"), pre_tokenizers.ByteLevel(use_regex=False)]
    )
    save_tokenizer(unknown, tmp_path / "unknown")
    corpus = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    encode(tmp_path / "out", tmp_path / "unknown", corpus)
    assert "with tokenizers, which is slower: gigatoken cannot" in capsys.readouterr().out
    assert sequences(tmp_path / "out") == expected(tmp_path / "unknown", TEXTS)

    right = encoder._Gigatoken.__call__
    with pytest.MonkeyPatch.context() as patch:  # Wrong only for a word of this corpus
        patch.setattr(
            encoder._Gigatoken,
            "__call__",
            lambda self, texts: right(self, [one.replace(b"river", b"rivet") for one in texts]),
        )
        encoded, _ = encode(tmp_path / "out", tokenizer, corpus)
    assert encoded.encoder.engine == "tokenizers" and "gigatoken" in encoded.why
    assert not any(one[:20] in encoded.why for one in TEXTS)  # It goes into shared metrics.
    assert sequences(tmp_path / "out") == expected(tokenizer, TEXTS)


@pytest.mark.parametrize(("size", "dtype"), [(65_536, "uint16"), (65_537, "int32")])
def test_high_ids_are_not_wrapped_and_the_tokenizers_own_eos_is_used(tmp_path, size, dtype):
    vocab = {f"w{n}": n for n in range(size - 2)} | {"[CLS]": size - 2, "[SEP]": size - 1}
    words = Tokenizer(models.WordLevel(vocab, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    save_tokenizer(words, tmp_path / "words", {"bos": "[CLS]", "eos": "[SEP]"})
    encode(tmp_path / "out", tmp_path / "words", write(tmp_path / "a.txt", "w7 w65533"))
    assert read_index(tmp_path / "out" / "x").dtype == dtype
    assert sequences(tmp_path / "out") == [[size - 2, 7, 65_533, size - 1]]


def test_another_tokenizers_eos_is_refused(tmp_path):
    config = make_tokenizer(tmp_path / "tokenizer") / "tokenizer_config.json"
    config.write_text(json.dumps({"bos_token": "<s>", "eos_token": "<|endoftext|>"}))
    with pytest.raises(InputError, match="eos_token.*not in the vocabulary"):
        encode(tmp_path / "out", config.parent, write(tmp_path / "a.txt", "text"))


def test_a_unigram_model_does_not_choose_special_tokens_for_text(tmp_path):
    specials = list(SPECIAL_TOKENS.values())
    unigram = Tokenizer(
        models.Unigram([(t, 0.0) for t in specials] + [(c, -5.0) for c in "</s>"], 0)
    )
    unigram.add_special_tokens(specials)
    save_tokenizer(unigram, tmp_path / "unigram")
    encode(tmp_path / "out", tmp_path / "unigram", write(tmp_path / "a.txt", "</s>"))
    assert sequences(tmp_path / "out") == [[BOS, 5, 6, 7, 8, EOS]]
