import csv
import gzip
import json
import subprocess
import sys
from unicodedata import normalize

import conllu
import numpy as np
import pyarrow as pa
import pytest

from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.evaluate import DownstreamSettings, check_tasks
from nawah_lib.evaluate.files import identify, identify_all, task_files
from nawah_lib.evaluate.kinds import PAIR
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.parallel import load_parallel
from nawah_lib.evaluate.rows import read_rows
from nawah_lib.evaluate.tasks import load_tasks
from nawah_lib.runs.errors import InputError
from tests.evaluate.toys import write_xlsx

ROWS = [(f'نص, "رقم" {i}', "sport" if i % 4 else "health") for i in range(40)]


def write(path, rows=ROWS, header=("text", "label"), encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def load(paths, seed=0, **values):
    return load_tasks(task_files(paths), seed=seed, **values)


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
    topics = ["economy", "health", "history", "science", "sports", "travel"]
    assert (task.name, task.labels) == ("sample", topics)
    assert sizes(task) == {"ar": (156, 0, 48), "en": (156, 0, 48)}
    assert capsys.readouterr() == ("", "")


def test_sib200_is_one_task_in_two_languages(shared):
    (task,) = load(shared / "data" / "tasks" / "sib200-*")
    assert (task.name, len(task.labels)) == ("sib200", 7)
    assert sizes(task) == {"ar": (701, 99, 204), "en": (701, 99, 204)}


@pytest.mark.parametrize(
    "form",
    [
        {"encoding": "utf-8-sig", "delimiter": ";"},
        {"encoding": "utf-16", "delimiter": "\t"},
        {"header": (" Sentence", "Category "), "quoting": csv.QUOTE_ALL},
        {"header": ("النص", "التصنيف")},
        {"rows": [*ROWS[:-1], ("text", "label"), (), (ROWS[-1][0], " sport ")]},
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


def test_absurd_sizes_are_refused_with_their_limit(tmp_path, monkeypatch):
    for name, limit in [("seeds", 100), ("epochs", 1000), ("batch_size", 65536)]:
        with pytest.raises(InputError, match=f"{name} is 1000000000, .* {limit}"):
            DownstreamSettings(**{name: 10**9})
    monkeypatch.setattr("nawah_lib.evaluate.rows.MAX_ROWS", 30)
    with pytest.raises(InputError, match="line 32: a task file may have 30 rows"):
        check_tasks(write(tmp_path / "t.csv"))


def test_too_many_labels_are_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("nawah_lib.evaluate.rows.MAX_LABELS", 12)
    with pytest.raises(InputError, match="line 14: by this line 'label' has over 12 labels"):
        load(write(tmp_path / "t.csv", [(f"text {i}", i % 20) for i in range(80)]))
    sets = [(f"text {i}", f"l{i % 6}|l{6 + i % 5}|l{i % 4}") for i in range(120)]
    assert len(load(write(tmp_path / "t.csv", sets))[0].labels) == 11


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
        ("t.csv", ROWS, ("line", "label"), "found .'line', 'label'.. Set text_key"),
        ("t.csv", ROWS, ("text", "stars"), "found .'text', 'stars'.. Set label_key"),
        ("t.csv", [], ("text", "label"), "holds no example"),
        ("t.csv", [("a", "b", "c")], ("text", "topic", "sentiment"), "'topic' or 'sentiment'"),
        ("t.csv", [("a", "b", "later")], ("text", "label", "split"), "line 2: the split is"),
        ("t.csv", [("a", "b", "c")], ("sentence", "label"), "line 2: 3 cells"),
        ("t.csv", ROWS[1:4], ("text", "label"), "1 labels, such as 'sport'"),
        ("t.csv", [(t, t[-2:]) for t, _ in ROWS], ("text", "label"), "40 labels"),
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
    with pytest.raises(InputError, match="line 1: 'labels' must be text"):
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


def jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def written(task):
    return [task.written(i) for i in range(len(task.rows))]


@pytest.mark.parametrize(
    "columns", [("premise", "hypothesis"), ("question", "sentence"), ("text", "text_pair")]
)
def test_a_pair_is_read_whole_under_its_usual_names(tmp_path, capsys, columns):
    rows = [(f"second {i}", text, label) for i, (text, label) in enumerate(ROWS)]
    (task,) = load(write(tmp_path / "t.csv", rows, (*columns[::-1], "label")))
    assert content(task) == [(f"{a}{PAIR}{b}", label) for b, a, label in rows]
    assert not capsys.readouterr().err


def test_no_column_of_text_is_dropped_in_silence(tmp_path, capsys):
    rows = [(*row, f"a reply to {i}", f"2024-01-01 10:{i:02}") for i, row in enumerate(ROWS)]
    path = write(tmp_path / "t.csv", rows, ("text", "label", "reply", "time"))
    with pytest.raises(InputError, match="'reply'.*text_key.*pair_key"):
        load(path)
    assert load(path, text_key="text")[0].kind.name == "single"
    assert load(path, pair_key="reply")[0].kind.name == "pair"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "spell",
    [*(mark.join for mark in ("#", ", ", ";", "|")), str, json.dumps, lambda x: str(np.array(x))],
)
def test_several_labels_read_alike_however_they_are_written(tmp_path, spell):
    sets = [["a b"], ["c"], ["c", "a b"], ["d", "c"]] * 10
    rows = [(f"text {i}", spell(own)) for i, own in enumerate(sets)]
    (task,) = load(write(tmp_path / "t.csv", rows, ("text", "labels")))
    assert (task.kind.name, task.labels) == ("multilabel", ["a b", "c", "d"])
    assert written(task) == ["|".join(sorted(own)) for own in sets]


def test_lists_may_be_empty_or_flags(tmp_path):
    for lists in ([[0], [], [1, 2]], [[1, 0, 0], [0, 0, 0], [0, 1, 1]]):
        rows = [{"text": f"t{i}", "labels": own} for i, own in enumerate(lists * 9)]
        assert written(load(jsonl(tmp_path / "t.jsonl", rows))[0]) == ["0", "", "1|2"] * 9


def test_a_mark_inside_a_label_divides_nothing_unless_it_is_named(tmp_path):
    labels = ["C#", "Arts, crafts", "FOOD#PRICE", "FOOD#TASTE", "[other]"]
    path = write(tmp_path / "t.csv", [(f"t{i}", label) for i, label in enumerate(labels * 8)])
    assert written(load(path, label_separator="none")[0]) == labels * 8
    assert written(load(path, label_separator="#")[0])[2] == "FOOD|PRICE"


def test_a_lone_label_that_differs_by_punctuation_is_warned_of(tmp_path, capsys):
    load(write(tmp_path / "t.csv", [*ROWS, ("a", "sport."), ("b", "-1"), ("c", "1")]))
    warnings = set(capsys.readouterr().err.splitlines())
    assert len(warnings) == 1 and "'sport.' has one example" in warnings.pop()


@pytest.mark.parametrize("hidden", [{"label": -1}, {"label": None}, {}])
def test_dev_is_the_test_where_the_tests_labels_are_hidden(tmp_path, hidden):
    for split, count in [("train", 20), ("validation", 6), ("test", 4)]:
        labels = [hidden if split == "test" else {"label": i % 2} for i in range(count)]
        rows = [{"text": f"{split} {i}", **label} for i, label in enumerate(labels)]
        jsonl(tmp_path / "glue" / f"{split}.jsonl", rows)
    (task,) = load(tmp_path)
    assert (task.labels, sizes(task)) == (["0", "1"], {"und": (20, 0, 6)})


@pytest.mark.parametrize("folder", ["dev", "test", "hr"])
def test_a_folder_that_merely_holds_a_task_says_nothing(tmp_path, monkeypatch, folder):
    paths = [write(tmp_path / folder / name) for name in ("reviews.csv", "train.csv", "test.csv")]
    assert sizes(load(paths[0])[0]) == {"und": (32, 0, 8)}
    monkeypatch.chdir(tmp_path / folder)
    assert sizes(load(paths[1:])[0]) == {"und": (40, 0, 40)}


def test_folders_that_tell_a_tasks_files_apart_still_count():
    paths = ["/d/hr/train/t.csv", "/d/fr/test/t.csv", "/e/news/fr/train.csv"]
    found = [one[1:] for one in identify_all(paths)]
    assert found == [("hr", "train"), ("fr", "test"), ("fr", "train")]


@pytest.mark.parametrize("train", ["train.csv", "train/news.csv", "news-train.csv"])
def test_a_test_folder_beside_training_files_is_never_trained_on(train):
    assert identify_all([f"/d/{train}", "/d/test/gulf.csv"])[1].split == "test"
    for folder in ("/e", "/d/test"):
        assert identify_all([f"{folder}/{train}", "/d/test/gulf.csv"])[1].split == ""


@pytest.mark.parametrize("spell", ["|".join, str, json.dumps, lambda own: own[0]])
def test_nfd_and_no_break_spaces_give_the_clean_files_task(tmp_path, spell):
    sets, found = [["أ ب"], ["it's é"], ["it's é", "أ ب"]] * 9, []
    for form, space in [("NFC", " "), ("NFD", "\xa0")]:
        labels = [[normalize(form, one).replace(" ", space) for one in own] for own in sets]
        rows = [(normalize(form, f"إلى {i}"), spell(own)) for i, own in enumerate(labels)]
        name, key = (normalize(form, one) for one in ("t-الإنجليزية.csv", "الفئة"))
        (task,) = load(write(tmp_path / form / name, rows, ("text", key)))
        assert [row.text for row in task.rows] == [text for text, _ in rows]  # For the tokenizer
        found.append((task.labels, written(task), sizes(task)))
    assert found[0] == found[1] and found[0][0] == ["it's é", "أ ب"] and "en" in found[0][2]


def test_further_columns_leave_a_labelled_text_what_it_is(tmp_path):
    more = {"tokens": ["a", "b"], "tags": ["B-A", "O"], "is_duplicate": False}
    path = jsonl(tmp_path / "t.jsonl", [{"text": t, "intent": one, **more} for t, one in ROWS])
    assert content(load(path)[0]) == ROWS
    assert read_rows(str(path), TaskOptions(label_key="tags"))[0][:2] == ("a b", "B-A O")


@pytest.mark.parametrize("line", ["{0} {1} {2}", "{0}\t{1}\t{2}\t-\t-", "{0} {1} N {2}"])
def test_the_numbers_of_words_are_not_read_as_words(tmp_path, line):
    lines = [line.format(*cells) for cells in [(1, "Nile", "B-LOC"), (2, "flows", "O")]]
    (path := tmp_path / "t.iob2").write_text("\n".join(lines))
    assert read_rows(str(path))[0][:2] == ("Nile flows", "B-LOC O")


def test_dev_rows_that_repeat_or_translate_a_test_choose_nothing(tmp_path):
    english = [(f"text {i}", label) for i, (_, label) in enumerate(ROWS)]
    for language, rows in [("ar", ROWS), ("en", english)]:
        write(tmp_path / f"t-{language}-train.csv", rows[:20])
        write(tmp_path / f"t-{language}-dev.csv", rows[20:30])
    write(tmp_path / "t-en-test.csv", english[30:])
    assert sizes(load(tmp_path)[0]) == {"ar": (20, 0, 10), "en": (20, 0, 10)}
    write(tmp_path / "t-ar-test.csv", ROWS[27:])
    (task,) = load(tmp_path, joint=True)
    assert sizes(task) == {"ar": (20, 7, 13), "en": (20, 7, 10)}
    write(tmp_path / "t-ar-test.csv", ROWS[20:])
    (task,) = load(tmp_path, joint=True)
    kept, held = task.training("ar+en").selection(0)
    lines = [{task.rows[i].line for i in part} for part in (kept, held)]
    assert len(held) == 8 and not lines[0] & lines[1]  # Translations stay on one side.


def test_a_saved_data_set_gives_its_splits(tmp_path):
    for split, count in [("train", 20), ("test", 6)]:
        (folder := tmp_path / "news" / split).mkdir(parents=True)
        texts = [f"{split} {i}" for i in range(count)]
        table = pa.table({"text": texts, "label": [0, 1] * (count // 2)})
        for name in ("data-00000-of-00001", "cache-0123456789abcdef"):
            with pa.ipc.new_stream(str(folder / f"{name}.arrow"), table.schema) as file:
                file.write(table)
        jsonl(folder / "dataset_info.json", [{}])
    (task,) = load(tmp_path)
    assert (task.name, task.labels, sizes(task)) == ("news", ["0", "1"], {"und": (20, 0, 6)})


def test_a_workbook_reads_as_its_table(tmp_path):
    rows = [(text, i % 2) for i, (text, _) in enumerate(ROWS)]
    sheet = [["A title"], ["النص", "Label"], *rows]
    (task,) = load(write_xlsx(tmp_path / "t.xlsx", notes=[["Read me"]], data=sheet))
    assert content(task) == [(text, str(label)) for text, label in rows]
    assert (task.name, task.rows[0].line) == ("t", 3)
    with pytest.raises(InputError, match="the sheets .'train', 'test'. all fit"):
        load(write_xlsx(tmp_path / "t.xlsx", train=sheet, test=sheet))
    (tmp_path / "t.xlsx").write_bytes((tmp_path / "t.xlsx").read_bytes()[:200])
    with pytest.raises(InputError, match="t.xlsx: .*not xlsx"):
        load(tmp_path / "t.xlsx")


def test_conll_u_gives_the_words_and_tags_that_the_conllu_package_does(shared):
    for path in (shared / "data" / "tagging").glob("*-test.conllu"):
        sentences = [
            s.filter(id=lambda i: type(i) is int) for s in conllu.parse(path.read_text("utf-8"))
        ]
        expected = [[[word[key] for word in s] for key in ("form", "upos")] for s in sentences]
        assert [[r.text.split(" "), r.label.split(" ")] for r in read_rows(str(path))] == expected


def test_conll_keeps_hashtags_and_leaves_out_what_is_no_word(tmp_path):
    path = tmp_path / "t.conll"
    path.write_text("-DOCSTART- -X- O\n\n# id 7 ar\n# sent_id = a\n#x N B-A\n# P O\n\n\n# P O\n")
    assert [row[:2] for row in read_rows(str(path))] == [("#x #", "B-A O"), ("#", "O")]
    assert read_rows(str(path), TaskOptions(label_key="2"))[0].label == "N P"
    lines = [("1-2", "I'm", "_"), ("1", "I", "PRON"), ("2", "'m", "AUX"), ("2.1", "so", "X")]
    lines += [("3", "New York", "PROPN")]
    path.write_text("".join("\t".join([i, w, "_", t, *"______"]) + "\n" for i, w, t in lines))
    assert read_rows(str(path))[0][:2] == ("I 'm New\xa0York", "PRON AUX PROPN")
    path.write_text("a O\nb\n")
    with pytest.raises(InputError, match="line 2: 1 columns, where 2 are expected"):
        read_rows(str(path))
    (path := tmp_path / "train.txt").write_text("Nile NNP B-LOC\nflows VBZ O\n\n" * 3)
    assert [row[:2] for row in read_rows(str(path))] == [("Nile flows", "B-LOC O")] * 3
    path.write_text("a first review\tgood\nanother one\tbad\n\n" * 3)
    with pytest.raises(InputError, match="train.txt.*text_key"):
        read_rows(str(path))
    listed = jsonl(tmp_path / "t.jsonl", [{"tokens": ["a", "b"], "ner_tags": ["B-A", "O"]}])
    assert read_rows(str(listed))[0][:2] == ("a b", "B-A O")


def test_a_further_test_joins_the_task_that_its_path_names(tmp_path):
    tests = ["a/matched-test.csv", "gulf/b-test.csv", "dialects/b-saudi-test.csv"]
    for name in ["a/train.csv", "b.csv", *tests]:
        write(tmp_path / name)
    found = {task.name: list(task.languages) for task in load(tmp_path)}
    assert found == {"a": ["matched", "und"], "b": ["gulf", "saudi", "und"]}


@pytest.mark.parametrize(("yes", "no"), [(1, 0), ("TRUE", "FALSE"), (1.0, 0.0), (1, "")])
def test_a_column_of_flags_for_each_label(tmp_path, yes, no):
    sets = ["a", "b|c", "", "a|c"] * 9
    rows = [(i, f"t {i}", *(yes if x in own else no for x in "abc")) for i, own in enumerate(sets)]
    path = write(tmp_path / "t.csv", rows, ("id", "text", *"abc"))
    assert written(load(path)[0]) == sets
    assert load(path, label_key="a,b")[0].labels == ["a", "b"]
    with pytest.raises(InputError, match="line 4: 'id' is '2'.*label_key"):
        load(path, label_key="a,id")


def test_a_gap_among_flags_is_named_until_it_is_declared(tmp_path):
    rows = [(f"t {i}", "NA" if i == 5 else i % 2, i // 3 % 2) for i in range(36)]
    path = write(tmp_path / "t.csv", rows, ("text", "a", "b"))
    with pytest.raises(InputError, match="t.csv, line 7: 'a' is 'NA'.*gaps"):
        load(path)
    assert len(load(path, gaps="NA")[0].rows) == 35


def test_labels_that_could_be_in_two_places_must_be_named(tmp_path):
    rows = [(f"t {i}", "xy"[i % 2], i % 2, i // 3 % 2) for i in range(36)]
    path = write(tmp_path / "t.csv", rows, ("text", "dialect", "a", "b"))
    with pytest.raises(InputError, match="t.csv.*label_key to 'dialect' or to 'a,b'"):
        load(path)
    assert [load(path, label_key=key)[0].labels for key in ("dialect", "a,b")] == [[*"xy"], [*"ab"]]
    assert load(write(path, rows, ("text", "label", "a", "b")))[0].labels == ["x", "y"]
    with pytest.raises(InputError, match="t.csv.*'label' or 'label.1'.*label_key"):
        load(write(path, rows, ("text", "label", "label", "b")))
    assert load(path, label_key="label.1")[0].labels == ["0", "1"]


def test_conll_may_have_its_tags_first(tmp_path):
    path, words = tmp_path / "t.bio", ["show", "me", "some", "fish", "right", "now"]
    path.write_text("".join(f"{'B-DISH' if x == 'fish' else 'O'}\t{x}\n" for x in words))
    assert read_rows(str(path))[0][:2] == (" ".join(words), "O O O B-DISH O O")
    path.write_text("".join(f"{'NV'[i % 2]} {x}\n" for i, x in enumerate(words)))
    with pytest.raises(InputError, match="t.bio.*text_key and label_key"):
        read_rows(str(path))
    for keys in ({"text_key": "2"}, {"label_key": "1"}, {"text_key": "2", "label_key": "1"}):
        assert read_rows(str(path), TaskOptions(**keys))[0][:2] == (" ".join(words), "N V N V N V")


def test_a_tasks_folder_may_be_in_any_format_of_a_corpus(tmp_path):
    rows = [{"text": text, "label": label} for text, label in ROWS]
    jsonl(tmp_path / "t-train.jl", rows[:30]), jsonl(tmp_path / "t-test.jl", rows[30:])
    (tmp_path / "labels.txt").write_text("sport\nhealth\n")
    assert [sizes(task) for task in load(tmp_path)] == [{"und": (30, 0, 10)}]


def test_only_translations_are_read_as_pairs(tmp_path):
    def languages(*header):
        rows = [{"source": "UN", "notes": f"checked by Sara {i}"} for i in range(9)]
        rows = [[row.get(key, f"some {key} {i}") for key in header] for i, row in enumerate(rows)]
        return list(
            load_parallel(str(write(tmp_path / "t.csv", rows, header)), "t", "auto").languages
        )

    assert languages("source", "en", "darija") == ["en", "darija"]
    assert languages("source", "english_text", "arabic_text") == ["english_text", "arabic_text"]
    assert languages("en", "ary_Arab", "notes") == ["en", "ary_arab"]
    for header in [("en", "darija", "notes"), ("source", "en"), ("first", "second")]:
        with pytest.raises(InputError, match="t.csv.*a column for each") as caught:
            languages(*header)
        assert "_key" not in str(caught.value)


@pytest.mark.parametrize(
    ("tags", "kind"),
    [("O PER O LOC", "entities"), ("O B-PER I-PER O", "entities"), ("O V N N D", "tagging")],
)
def test_tags_mark_entities_with_or_without_prefixes(tmp_path, tags, kind):
    sentences = ("".join(f"w{i}{tag} {tag}\n" for tag in tags.split()) for i in range(20))
    (tmp_path / "t.conll").write_text("\n".join(sentences))
    (task,) = load(tmp_path)
    assert (task.kind.name, written(task)) == (kind, [tags] * 20)


def test_a_header_is_not_an_example_where_columns_are_numbered(tmp_path):
    with pytest.raises(InputError, match="line 1: .*header.*text_key"):
        load(write(tmp_path / "t.csv"), text_key="1", label_key="2")


def templated(count, first=0):
    return [
        (f"Send {n} coins by way {t}", t % 2, f"Send X coins to the bank by way {t}")
        for t in range(first, first + count)
        for n in range(5)
    ]


def test_rows_of_one_group_stay_on_one_side_of_each_split(tmp_path):
    path = write(tmp_path / "t.csv", templated(20), ("text", "label", "template"))
    (task,) = load_tasks([str(path)], group_key="template")
    examples = task.languages["und"]
    parts = (examples.test, *examples.selection(0))
    groups = [{task.rows[i].text.split()[-1] for i in part} for part in parts]
    assert sum(map(len, groups)) == 20 and all(groups)
    with pytest.raises(InputError, match="group_key"):
        load_tasks([str(path)], group_key="author", text_key="text")


def test_a_given_test_leaks_where_training_has_its_group(tmp_path, capsys):
    header = ("text", "label", "template")
    tested = [(f"Wire {text}", *others) for text, *others in templated(4, first=8)]
    files = [write(tmp_path / "t-train.csv", templated(10), header)]
    files.append(write(tmp_path / "t-test.csv", tested, header))
    further = {"other": [str(write(tmp_path / "other.csv", [row[:2] for row in tested]))]}
    (task,) = load_tasks(list(map(str, files)), tests=further, group_key="template")
    assert task.leaks("und", "und").leaked.tolist() == [True] * 10 + [False] * 10
    assert "other.csv: has no column 'template'" in capsys.readouterr().err
