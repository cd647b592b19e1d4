"""Held-out text stays out of the bins, however its file is saved and wherever it lies."""

import csv
import gzip
import json

import numpy as np
import pandas as pd
import pytest

from nawah_lib.bins import exclude
from nawah_lib.bins.exclude import index_excluded
from nawah_lib.runs.errors import InputError
from tests.bins.encoding_runs import encode, make_tokenizer
from tests.corpus.files import jsonl, write

ENGLISH = ["Where, then, did my new card go?", "The ferry leaves the island at dawn."]
ARABIC = ["أين ذهبت بطاقتي الجديدة؟", "تغادر العبارة الجزيرة عند الفجر."]
ROWS = pd.DataFrame({"id": [1, 2], "label": ["banks", "travel"], "en": ENGLISH, "ar": ARABIC})
RECORDS = ROWS.to_dict("records")
TEXTS = ENGLISH + ARABIC
LABELLED = "".join(f"{text}\tbanks\n" for text in TEXTS)
REVIEWS = pd.DataFrame({"text": [text.replace(" ", "\n", 2) for text in TEXTS], "label": "banks"})
TAGGED = "\n".join("".join(f"{word} O\n" for word in text.split()) for text in TEXTS)
FILES = {
    "three lines.csv": REVIEWS.to_csv(index=False),
    "one tab.devtest": "\n".join(["a\ttab", *TEXTS]),
    "ragged.txt": LABELLED + "it has no label\n",
    "short first row.tsv": LABELLED.replace("\tbanks", "", 1),
    "few labels.txt": LABELLED.replace("\tbanks", "", 3),
    "records.txt": "\n".join(map(json.dumps, RECORDS)),
    "lists.jsonl": "\n".join(json.dumps([text, "banks"]) for text in TEXTS),
    "a.conll": TAGGED,
    "conll.txt": TAGGED,
    "a.tsv": ROWS.to_csv(sep="\t", index=False),
    "no header.tsv": ROWS.to_csv(sep="\t", index=False, header=False),
    "one column.tsv": "\n".join(["sentence", *ENGLISH, *ARABIC]),
    "table.dev": ROWS.to_csv(sep="\t", index=False),
    "lines.dev": "\n".join(ENGLISH + ARABIC),
    "records.dev": "\n".join(map(json.dumps, RECORDS)),
    "a.csv": ROWS.to_csv(index=False),
    "no header.csv": ROWS.to_csv(index=False, header=False),
    "one column.csv": pd.DataFrame({"query": ENGLISH + ARABIC}).to_csv(index=False),
    "titled.csv": "The test set\n\n" + ROWS.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "excel.csv": ("sep=;\r\n" + ROWS.to_csv(sep=";", index=False)).encode("utf-16"),
    "a.json": json.dumps(RECORDS),
    "nested.jsonl.gz": gzip.compress(json.dumps({"turns": [{"said": RECORDS}]}).encode()),
    "words.jsonl": "\n".join(json.dumps({"tokens": text.split()}) for text in ENGLISH + ARABIC),
    "a.parquet": ROWS.to_parquet(),
    "splits.parquet": ROWS.assign(split=["train", "test"]).to_parquet(),
    "splits.jsonl": ROWS.assign(split=["dev", "test"]).to_json(orient="records", lines=True),
    "a.txt": "\r\n".join(ENGLISH + ARABIC),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize("name", FILES)
def test_every_column_of_text_counts_and_a_label_rules_out_no_article(tmp_path, name):
    holding = [f"It began so.\n{text.upper()} And so it ended." for text in ENGLISH + ARABIC]
    clean = ["Banks lend money for travel.", "1 or 2", "The ferry leaves the island at dusk."]
    index = index_excluded([str(write(tmp_path / name, FILES[name]))])
    assert index.matches([*holding, *clean]).tolist() == [True] * 4 + [False] * 3


@pytest.mark.parametrize("max_tokens", [0, 3000])
def test_the_bins_are_those_of_a_corpus_without_the_documents(tmp_path, tokenizer, max_tokens):
    rng = np.random.default_rng(0)

    def words(count):
        return " ".join(f"w{n}" for n in rng.integers(0, 10**4, count))

    held_out = [words(count) for count in rng.integers(4, 40, 30)]
    clean = [words(count) for count in rng.integers(1, 30, 100)]
    tainted = [f"{words(n % 3 * 5)} {text}! {words(n % 2 * 5)}" for n, text in enumerate(held_out)]
    article = words(60)  # Spread over two documents
    tainted += [" ".join(article.split()[:30]), " ".join(article.split()[30:]), "Thank you!"]
    texts = [str(text) for text in rng.permutation([*clean, *tainted, *tainted[:3], clean[0], ""])]
    file = write(tmp_path / "test.txt", "\n".join([*held_out, article, "thank you"]))
    values = {"max_tokens": max_tokens, "deduplicate": True, "workers": 2}
    corpus = write(tmp_path / "a.jsonl", jsonl(texts))
    encoded, files = encode(tmp_path / "out", tokenizer, corpus, exclude=file, **values)
    without = write(tmp_path / "b.jsonl", jsonl(text for text in texts if text in clean))
    assert files == encode(tmp_path / "out", tokenizer, without, **values)[1]
    if not max_tokens:
        assert encoded.stats["x"].drops == {"excluded": 36, "duplicate": 1, "empty": 1}


def test_what_cannot_be_excluded_is_refused(tmp_path, tokenizer, monkeypatch):
    corpus = write(tmp_path / "a.jsonl", jsonl(ENGLISH))
    for file, said in [
        (corpus, "every document holds held-out text"),
        (write(tmp_path / "empty.tsv", ""), "holds no text"),
        (write(tmp_path / "ids.jsonl", '{"id": 1}'), "holds no text"),
        (write(tmp_path / "cut.jsonl", jsonl(ARABIC) + '{"text": "cu'), "line 3"),
    ]:
        with pytest.raises(InputError, match=said):
            encode(tmp_path / "out", tokenizer, corpus, exclude=file, on_error="skip")
    monkeypatch.setattr(exclude, "MAX_CHARACTERS", 40)
    with pytest.raises(InputError, match="limit of 40 characters"):
        index_excluded([str(corpus)])


def test_a_real_tasks_sentences_are_found_inside_articles(shared):
    file = shared / "data" / "tasks" / "sib200-ar-test.tsv"
    sentences = pd.read_csv(file, sep="\t").text.tolist()
    lines = gzip.decompress((shared / "data/corpus/ar-valid.jsonl.gz").read_bytes()).splitlines()
    articles = [json.loads(line)["text"] for line in lines[:100]]
    tainted = [f"{articles[0][:300]} {text} {articles[1][:300]}" for text in sentences]
    index = index_excluded([str(file)])
    assert len(tainted) == 204 and index.matches(tainted).all()
    assert not index.matches(articles).any()


def test_dialogues_that_only_look_like_conll_are_read_by_their_lines(tmp_path):
    turns = [
        f"we will meet at gate number {n} before the train to the coast leaves" for n in range(6)
    ]
    pairs = (
        f"A\t{first}\nB\t{second}\n" for first, second in zip(turns[::2], turns[1::2], strict=True)
    )
    (path := tmp_path / "talks.txt").write_text("\n".join(pairs))
    assert index_excluded([str(path)]).matches(turns).all()
