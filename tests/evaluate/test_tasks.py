import csv
import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

from nawah_lib.corpus.sample import TOPICS, sample_tasks
from nawah_lib.evaluate import DownstreamSettings, check_tasks
from nawah_lib.evaluate.files import identify
from nawah_lib.evaluate.tasks import load_tasks
from nawah_lib.runs.errors import InputError

ROWS = [(f'نص, "رقم" {i}', "sport" if i % 4 else "health") for i in range(40)]


def write(path, rows=ROWS, header=("text", "label"), encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def load(paths, seed=0, **values):
    return load_tasks(check_tasks(paths, DownstreamSettings(**values)), seed=seed, **values)


def content(task):
    (examples,) = task.languages.values()
    return [(t, task.labels[n]) for t, n in zip(examples.texts, examples.labels, strict=True)]


def sizes(task):
    return {name: (len(e.train), len(e.dev), len(e.test)) for name, e in task.languages.items()}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/d/sib200-ar-train.tsv", ("/d/sib200", "ar", "train")),
        ("/d/News_English_Validation.CSV", ("/d/News", "en", "dev")),
        ("/d/sib200/arb_Arab/test.tsv", ("/d/sib200", "ar", "test")),
        ("/d/sib200/train/fra_Latn.jsonl.gz", ("/d/sib200", "fra_latn", "train")),
        ("/d/fr/reviews.dev.csv", ("/d/reviews", "fr", "dev")),
        ("/d/news/train-00001-of-00002.parquet", ("/d/news", "", "train")),
        ("/d/it-tickets.csv", ("/d/it-tickets", "", "")),
        ("/test/d/contest.csv", ("/test/d/contest", "", "")),
    ],
)
def test_a_path_gives_task_language_and_split(path, expected):
    task, language, split = identify(path)
    assert (str(task), language, split) == expected


def test_the_sample_is_one_task_with_its_own_test_passages(capsys):
    (task,) = load(sample_tasks())
    task.remark()
    assert (task.name, task.labels) == ("sample", sorted(TOPICS))
    assert sizes(task) == {"ar": (156, 0, 48), "en": (156, 0, 48)}
    assert capsys.readouterr() == ("", "")


def test_sib200_is_one_task_in_two_languages(shared):
    (task,) = load(shared / "data" / "tasks")
    assert (task.name, len(task.labels)) == ("sib200", 7)
    assert sizes(task) == {"ar": (701, 99, 204), "en": (701, 99, 204)}


@pytest.mark.parametrize(
    "form",
    [
        {"encoding": "utf-8-sig", "delimiter": ";"},
        {"encoding": "utf-16", "delimiter": "\t"},
        {"header": (" Sentence", "Category "), "quoting": csv.QUOTE_ALL},
        {"header": ("النص", "التصنيف")},
        {"rows": [*ROWS[:-1], ("text", "label"), (), (ROWS[-1][0], " Sport")]},
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert content(load(write(tmp_path / "t.csv", **form))[0]) == ROWS


def test_json_numbers_are_the_labels_that_a_table_spells(tmp_path):
    lines = [json.dumps({"text": f"t{i}", "label": [2, 10, "2", 10.0][i % 4]}) for i in range(20)]
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    (task,) = load(tmp_path / "*.gz")
    assert task.labels == ["2", "10"]
    assert task.languages["und"].labels.tolist() == [0, 1] * 10


def test_columns_give_split_and_language(tmp_path):
    splits = ["train", "TRAIN", "validation", "test"]
    rows = [
        (t, "ab"[i // 4 % 2], splits[i % 4], "ar" if i < 24 else "English")
        for i, (t, _) in enumerate(ROWS)
    ]
    (task,) = load(write(tmp_path / "t.csv", rows, ("text", "label", "split", "lang")))
    assert sizes(task) == {"ar": (12, 6, 6), "en": (8, 4, 4)}


def test_namesakes_in_two_folders_stay_two_tasks(tmp_path):
    write(tmp_path / "a" / "news.csv"), write(tmp_path / "b" / "news.csv")
    (tmp_path / "a" / "labels.txt").write_text("sport\nhealth\n")
    assert [task.name for task in load(tmp_path)] == ["a/news", "b/news"]


def test_a_single_file_is_split_by_seed_and_label_with_copies_together(tmp_path):
    path = write(tmp_path / "t.csv", ROWS + ROWS)
    first, again, other = (load(path, seed)[0] for seed in (1, 1, 2))
    test = first.languages["und"].test
    assert np.bincount(first.languages["und"].labels[test]).tolist() == [4, 12]
    assert sorted([*test, *first.languages["und"].train]) == list(range(80))
    assert first.leaks("und", "und").count == 0
    assert list(test) == list(again.languages["und"].test) != list(other.languages["und"].test)


def test_translations_are_split_alike(tmp_path):
    write(tmp_path / "t-ar.csv")
    write(tmp_path / "t-en.csv", [(f"text {-i}", label) for i, (_, label) in enumerate(ROWS)])
    arabic, english = load(tmp_path)[0].languages.values()
    assert list(arabic.places[arabic.test]) == list(english.places[english.test])


def translations(folder, ids, blank=False, shuffled=False):
    """Write one task in two languages. A text's number is the same in both."""
    labels = np.random.default_rng(0).choice(["a", "b", "c"], 100)
    for language, word in [("ar", "نص"), ("en", "text")]:
        rows = [[f"{word} {i}", label, 1000 - i] for i, label in enumerate(labels)]
        if language == "ar" and blank:
            rows[3][0] = ""
        if language == "ar" and shuffled:
            rows = [rows[i] for i in np.random.default_rng(1).permutation(100)]
        if ids == "renumbered":
            rows = [[*row[:2], place] for place, row in enumerate(rows)]
        write(folder / f"t-{language}.csv", rows, ("text", "label", "ID" if ids else "other"))
    return load(folder)[0]


def numbers(task, language, split):
    examples = task.languages[language]
    return {examples.texts[i].split()[1] for i in getattr(examples, split)}


@pytest.mark.parametrize(
    ("ids", "blank", "shuffled"), [(False, True, False), (True, False, True), (True, True, True)]
)
def test_translations_are_paired_by_id_or_by_their_original_place(tmp_path, ids, blank, shuffled):
    task = translations(tmp_path, ids, blank, shuffled)
    assert len(numbers(task, "en", "test")) in range(18, 23)
    assert not numbers(task, "en", "test") & numbers(task, "ar", "train")
    assert not numbers(task, "ar", "test") & numbers(task, "en", "train")
    assert not task.unpaired


@pytest.mark.parametrize("ids", [False, "renumbered"])
def test_rows_that_cannot_be_paired_are_said_to_risk_a_leak(tmp_path, capsys, ids):
    task = translations(tmp_path, ids, shuffled=True)
    task.remark()
    assert task.unpaired == {("ar", "en"), ("en", "ar")}
    assert "t (ar → en): transfer may leak" in capsys.readouterr().err


def test_files_sorted_by_label_cannot_be_paired_by_place(tmp_path, capsys):
    for language, word, step in [("ar", "نص", 1), ("en", "text", -1)]:
        rows = [(f"{word} {i}", "abc"[i % 3]) for i in range(90)[::step]]
        write(tmp_path / f"t-{language}.csv", sorted(rows, key=lambda row: row[1]))
    load(tmp_path)[0].remark()
    assert "t (ar → en): transfer may leak" in capsys.readouterr().err


def test_a_made_test_leaks_where_another_language_trains_on_all_its_translations(tmp_path):
    translations(tmp_path, ids=False)
    write(tmp_path / "t-en-test.csv", [("one", "a"), ("two", "b")])
    (task,) = load(tmp_path)
    assert [task.leaks(*pair).share for pair in [("en", "ar"), ("ar", "en")]] == [1, 0]


@pytest.mark.parametrize("fault", ["blank", "shuffled"])
def test_sib200s_training_files_alone_are_split_alike(shared, tmp_path, fault):
    ids = {}
    for language in ("ar", "en"):
        text = (shared / f"data/tasks/sib200-{language}-train.tsv").read_text("utf-8")
        header, *rows = (line.split("\t") for line in text.splitlines())
        if language == "ar":
            rows = rows[::-1] if fault == "shuffled" else [[*rows[0][:2], ""], *rows[1:]]
        ids[language] = np.array([row[0] for row in rows])
        write(tmp_path / f"sib-{language}.csv", rows, header)
    arabic, english = load(tmp_path)[0].languages.values()
    tested = set(ids["en"][english.places[english.test]])
    assert len(tested) in range(135, 145)
    assert not tested & set(ids["ar"][arabic.places[arabic.train]])


def test_every_spelling_of_a_gap_is_an_empty_cell(tmp_path, capsys):
    gaps = [("some text", gap) for gap in ("NA", "NaN", "#N/A", "null", "<NA>")]
    assert content(load(write(tmp_path / "t.csv", [*gaps, ("NA", "sport"), *ROWS]))[0]) == ROWS
    assert "left out 6 of 46 rows" in capsys.readouterr().err


def test_absurd_sizes_are_refused_with_their_limit(tmp_path, monkeypatch):
    for name, limit in [("seeds", 100), ("epochs", 1000), ("batch_size", 65536)]:
        with pytest.raises(InputError, match=f"{name} is 1000000000, .* {limit}"):
            DownstreamSettings(**{name: 10**9})
    monkeypatch.setattr("nawah_lib.evaluate.rows.MAX_ROWS", 30)
    with pytest.raises(InputError, match="line 32: a task file may have 30 rows"):
        check_tasks(write(tmp_path / "t.csv"))


def test_a_dev_split_that_serves_as_the_test_chooses_nothing(tmp_path):
    write(tmp_path / "t-train.csv", ROWS[:30]), write(tmp_path / "t-dev.csv", ROWS[30:])
    examples = load(tmp_path)[0].languages["und"]
    assert [examples.texts[i] for i in examples.test] == [text for text, _ in ROWS[30:]]
    assert sorted(np.concatenate(examples.selection(0))) == list(examples.train)


def test_leaks_new_labels_and_empty_cells_are_warned_of(tmp_path, capsys):
    write(tmp_path / "t-train.csv", ROWS[:30])
    test = [('نَصّ,  "رقم" 3', "sport"), ("new", "travel"), ("unlabelled", ""), *ROWS[30:]]
    write(tmp_path / "t-test.csv", test)
    load(tmp_path)[0].remark()
    warnings = capsys.readouterr().err
    assert "1 of 12 test texts (8.3%) are also in the training split" in warnings
    assert "['travel']" in warnings
    assert "left out 1 of 13 rows for an empty text or label, the first at line 4" in warnings


@pytest.mark.parametrize(
    ("name", "rows", "header", "message"),
    [
        ("t.csv", ROWS, ("words", "label"), "found .'words', 'label'.. Set text_key"),
        ("t.csv", ROWS, ("text", "stars"), "found .'text', 'stars'.. Set label_key"),
        ("t.csv", [], ("text", "label"), "holds no example"),
        ("t.csv", [("a", "b", "c")], ("text", "topic", "sentiment"), "'topic' or 'sentiment'"),
        ("t.csv", [("a", "b", "later")], ("text", "label", "split"), "line 2: the split is"),
        ("t.csv", [("a", "b", "c")], ("sentence", "label"), "line 2: 3 cells"),
        ("t.csv", ROWS[1:4], ("text", "label"), "every training label is 'sport'"),
        ("t.csv", [(t, t) for t, _ in ROWS], ("text", "label"), "40 labels"),
        ("t.csv", [("a", "b", "test"), ("c", "d", "")], ("text", "label", "split"), "3: no split"),
        ("t-test.csv", ROWS, ("text", "label"), "no training example"),
        (
            "t.csv",
            [*[(*r, "train") for r in ROWS], ("a", "other", "test")],
            ("text", "label", "split"),
            "no test label occurs",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, rows, header, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        check_tasks(write(tmp_path / name, rows, header))


def test_missing_files_and_nested_labels_are_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        check_tasks(tmp_path / "*.csv")
    (tmp_path / "t.jsonl").write_text('{"text": "a", "labels": {"b": "c"}}\n')
    with pytest.raises(InputError, match="line 1: 'labels' holds nested values"):
        check_tasks(tmp_path)


def test_unusual_columns_can_be_named(tmp_path):
    path = write(tmp_path / "t.csv", header=("words", "language"))
    assert content(load(path, text_key="words", label_key="language")[0]) == ROWS


def test_checking_tasks_imports_nothing_heavy():
    code = (
        "import sys, nawah_lib.evaluate as d, nawah_lib.corpus.sample as s;"
        "d.check_tasks(s.sample_tasks());"
        "sys.exit(bool({'torch', 'pandas', 'sklearn'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
