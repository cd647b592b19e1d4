"""Rule 3: every entry reads what is declared, and names the option that settles an ambiguity."""

import csv
import io
import json
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count

import numpy as np
import pytest

from nawah_lib.corpus import ReadOptions, documents
from nawah_lib.evaluate import serve
from nawah_lib.evaluate.files import task_files
from nawah_lib.evaluate.tasks import load_tasks
from nawah_lib.evaluate.windows import WINDOWS_KEY, Windowing
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from tests.corpus.files import write
from tests.rules.project import write_tiny_model

pytestmark = pytest.mark.usefixtures("no_drawing")

WORDS = ["طلب", "رسوم", "المدرسة", "order", "late", "river"]
ROWS = [
    (f'{a} {b}, "{a}" في {n}', ["billing", "account"][n % 2])
    for n, (a, b) in enumerate((a, b) for a in WORDS for b in WORDS)
]
FOLDER_ENTRIES = ["documents", "01", "02", "tasks", "chats"]  # `predict` takes one file.
ENTRIES = [*FOLDER_ENTRIES, "predict"]


def table(rows=ROWS, header=("text", "label"), separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(
        [header, *rows] if header else rows
    )
    return out.getvalue()


def jsonl(rows=ROWS):
    return "".join(json.dumps({"text": t, "label": y}, ensure_ascii=False) + "\n" for t, y in rows)


@contextmanager
def spying():
    """Give `predict` a classifier that only notes the texts which reach it."""
    seen, config = [], {"architectures": ["BertForSequenceClassification"]}

    class Spy(serve.Predictor):
        def read(self, texts):
            seen.extend(text.strip() for text in texts)  # As its tokenizer would
            return np.zeros((len(texts), 2), np.float32), np.ones(len(texts), int)

    spy = Spy("spy", config | {WINDOWS_KEY: asdict(Windowing.fitting(8))}, None, 0, 8, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serve, "load_predictor", lambda *_, **__: spy)
        yield seen


class Entries:
    """Each way into the reader. It returns what it made of a file, which its texts decide."""

    def __init__(self, folder):
        self.folders, self.made = (folder / str(n) for n in count()), {}
        self.clean = write(folder / "clean.csv", table())
        self.corpus_stages = {"01": self.tokenizer, "02": self.bins}

    def read(self, entry, path, **options):
        if entry not in ("tasks", "chats"):
            options.pop("label_key", None)
        return (self.corpus_stages.get(entry) or getattr(self, entry))(str(path), **options)

    def expected(self, entry):
        if entry not in self.made:
            self.made[entry] = self.read(entry, self.clean)
        return self.made[entry]

    def documents(self, path, **options):
        return list(documents(path, ReadOptions(**options)))

    def tokenizer(self, path, **options):
        settings = {"run_dir": next(self.folders), "corpora": {"ar": path}, "vocab_size": 270}
        self.result = build_tokenizer(TokenizerSettings(**settings, **options))
        return (self.result.folder / "dict.txt").read_text("utf-8")

    def bins(self, path, **options):
        if "run" not in self.made:
            self.tokenizer(self.clean)
            self.made["run"] = self.result.folder.parent
        settings = BinsSettings(run_dir=self.made["run"], corpora={"ar": path}, **options)
        self.result = build_bins(settings.replace(force=True))
        return (self.result.folder / "ar.bin").read_bytes()

    def tasks(self, path, **options):
        (task,) = load_tasks(task_files(path), **options)
        return [(row.text.strip(), task.written(i)) for i, row in enumerate(task.rows)]

    def predict(self, path, **options):
        with spying() as seen:
            serve.predict_file("spy", path, next(self.folders).with_suffix(".csv"), **options)
        return sorted(seen)

    def chats(self, path, text_key="text", label_key="label", **options):
        from nawah_lib.onebit import load_tokenizer
        from nawah_lib.onebit.data import read_examples

        if "vocabulary" not in self.made:
            write_tiny_model(model := next(self.folders).with_suffix(".gguf"), WORDS)
            self.made["vocabulary"] = load_tokenizer(model)
        keys = {"prompt_key": text_key, "answer_key": label_key}
        found = read_examples([path], self.made["vocabulary"], ReadOptions(**options), **keys)
        return [one.ids.tolist() for one in found]


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    return Entries(tmp_path_factory.mktemp("entries"))


def test_the_clean_file_gives_its_texts_and_nothing_else(entries):
    texts = [text for text, _ in ROWS]
    assert entries.expected("documents") == texts and entries.expected("tasks") == ROWS
    assert entries.expected("predict") == sorted(texts)
    assert len(entries.expected("chats")) == len(ROWS)
    assert "river" in entries.expected("01") and "billing" not in entries.expected("01")


UNTIDY = "Tickets of May\n;\n" + table(separator=";") + ";\n\n"
SAME = {
    "untidy table": ("a.csv", UNTIDY.replace("\n", "\r\n").encode("utf-16")),
    "a title as full as the header": ("a.csv", "Exported,May 2026\n" + table()),
    "notes above a blank line": ("a.csv", "From,Sara\nTo,Omar\nRows,36\n\n" + table()),
    "JSON Lines": ("a.jsonl", jsonl().encode("utf-8-sig")),
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_declared_file_reads_like_the_clean_one(entries, tmp_path, entry, form):
    name, data = SAME[form]
    assert entries.read(entry, write(tmp_path / name, data)) == entries.expected(entry)


# A file, what its refusal must name, and the options that settle it
AMBIGUOUS = {
    "windows-1256": (
        ("a.csv", table().encode("cp1256")),
        "windows-1256.*UTF-16.*encoding",
        {"encoding": "windows-1256"},
    ),
    "UTF-16 with no mark": (
        ("a.csv", table().encode("utf-16-le")),
        "windows-1256.*UTF-16.*encoding",
        {"encoding": "utf-16-le"},
    ),
    "unknown extension": (("a.dat", jsonl()), "file_format", {"file_format": "jsonl"}),
    "no header": (
        ("a.tsv", table(header=None, separator="\t")),
        "no header.*_key",
        {"text_key": "1", "label_key": "2"},
    ),
    "a cell that reads text": (
        ("a.csv", table([(*row, ["text", "image"][n % 2]) for n, row in enumerate(ROWS)], "qyz")),
        "no field.*_key",
        {"text_key": "q", "label_key": "y"},
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_an_ambiguous_file_is_refused_with_an_option_that_works(entries, tmp_path, entry, case):
    (name, data), named, options = AMBIGUOUS[case]
    path = write(tmp_path / name, data)
    with pytest.raises(InputError, match=f"{name}.*{named}"):
        entries.read(entry, path)
    assert entries.read(entry, path, **options) == entries.expected(entry)


@pytest.mark.parametrize("entry", ENTRIES)
def test_no_encoding_is_mixed_within_a_file(entries, tmp_path, entry):
    mixed = write(tmp_path / "a.jsonl", jsonl().encode() + jsonl().encode("cp1256"))
    skip = {} if entry in ("tasks", "predict") else {"on_error": "skip"}
    with pytest.raises(InputError, match=f"a.jsonl, line {len(ROWS) + 1}.*windows-1256"):
        entries.read(entry, mixed, **skip)


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("entry", ["documents", "01", "02", "predict"])
def test_a_table_named_txt_never_puts_labels_into_texts(entries, tmp_path, entry, separator):
    path = write(tmp_path / "a.txt", table(separator=separator))
    with pytest.raises(InputError, match="a.txt.*text_key.*file_format"):
        entries.read(entry, path)
    write(tmp_path / "a.txt", table(header=("Tweet", "Class"), separator=separator))
    assert entries.read(entry, path, text_key="Tweet") == entries.expected(entry)


TABBED = table(header=None, separator="\t")
RECORDS_AS_TXT = {
    "an unlabelled row": (TABBED + "no label\n", None),
    "a trailing tab": (TABBED.replace("\n", "\t\n", 1), "1"),
    "two lines": (table([("two\nlines", "billing"), *ROWS], ("query", "intent"), "\t"), "query"),
    **{mark: (table(header=("query", "intent"), separator=mark), "query") for mark in ",;|"},
    "no header": (table(header=None), "1"),
    "JSON Lines": (jsonl().replace('{"text"', '{"query"'), "query"),
}


@pytest.mark.parametrize("form", RECORDS_AS_TXT)
@pytest.mark.parametrize("entry", ["documents", "predict"])
def test_untidy_records_named_txt_need_their_column_named(entries, tmp_path, entry, form):
    data, key = RECORDS_AS_TXT[form]
    path = write(tmp_path / "a.txt", data)
    with pytest.raises(InputError, match="a.txt.*text_key.*file_format"):
        entries.read(entry, path)
    if key:
        texts = entries.read(entry, path, text_key=key)
        assert [text for text in texts if text != "two\nlines"] == entries.expected(entry)


def test_chats_in_json_lines_named_txt_are_never_trained_on_as_text(entries, tmp_path):
    path = write(tmp_path / "a.txt", jsonl())
    with pytest.raises(InputError, match="a.txt.*file_format to json"):
        entries.read("chats", path)
    assert entries.read("chats", path, file_format="json") == entries.expected("chats")


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("line", ["body", "mind, body, and soul", "Hello, message", "a\tb"])
def test_prose_stays_prose_whatever_column_another_file_has(entries, tmp_path, line, place):
    texts = ["It rained.", "We paid 1,200 riyals", "Sara, who came, left.", "No,thanks", "The end"]
    texts.insert(place, line)
    path = write(tmp_path / "a.txt", "\n".join(texts))
    assert entries.read("documents", path, text_key="body") == texts
    assert entries.read("predict", path) == sorted(texts)


@pytest.mark.parametrize("texts", [[text for text, _ in ROWS], WORDS], ids=["long", "short"])
@pytest.mark.parametrize("labels", [["comment", "complaint"], ["complaint", "comment"]])
def test_a_label_with_a_usual_name_is_no_header(entries, tmp_path, texts, labels):
    rows = [(text, labels[n % 2]) for n, text in enumerate(texts)]
    with pytest.raises(InputError, match="a.tsv.*no header"):
        entries.read("predict", write(tmp_path / "a.tsv", table(rows, None, "\t")))


def test_a_text_may_be_the_name_of_its_column(entries, tmp_path):
    rows = [("text", "billing"), *ROWS]
    assert entries.read("tasks", write(tmp_path / "a.csv", table(rows))) == rows


@pytest.mark.parametrize("entry", ["documents", "tasks", "predict"])
def test_a_short_first_row_is_no_title_where_columns_are_numbered(entries, tmp_path, entry):
    path = write(tmp_path / "a.tsv", "it has no label\n" + TABBED)
    with pytest.raises(InputError, match="a.tsv, line 1: 1 cells"):
        entries.read(entry, path, text_key="1", label_key="2")


@pytest.mark.parametrize("entry", ["documents", "predict"])
def test_a_list_on_each_line_is_not_several_texts(entries, tmp_path, entry):
    with pytest.raises(InputError, match="a.jsonl, line 1: a record must be"):
        entries.read(entry, write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, ROWS))))


@pytest.mark.parametrize("entry", ["documents", "predict"])
def test_lines_that_all_hold_a_tab_are_text_once_that_is_declared(entries, tmp_path, entry):
    path = write(tmp_path / "a.txt", "a\tb\nc\td\n")
    with pytest.raises(InputError, match="a.txt.*file_format"):
        entries.read(entry, path)
    assert entries.read(entry, path, file_format="text") == ["a\tb", "c\td"]


@pytest.mark.parametrize(
    ("flags", "texts"),
    [(["--text-key", "2"], ["b", "d"]), (["--file-format", "text"], ["a\tb", "c\td"])],
)
def test_the_command_has_the_options_that_a_refusal_names(nawah, tmp_path, flags, texts):
    command = [
        "predict",
        "spy",
        write(tmp_path / "a.txt", "a\tb\nc\td\n"),
        "-o",
        tmp_path / "a.csv",
    ]
    with spying() as seen:
        assert "file_format" in nawah(*command, status=1)
        nawah(*command, *flags)
    assert sorted(seen) == texts


@pytest.mark.parametrize("entry", FOLDER_ENTRIES)
def test_other_files_in_a_folder_are_skipped_and_listed(entries, tmp_path, capsys, entry):
    expected, strays = entries.expected(entry), ["download.sh", "log.html", "notes.bak"]
    strays += ["README_ar.md", "LICENSE-CC.txt", "CHANGELOG.md", "checksums.txt"]
    write(tmp_path / "data.jsonl", jsonl())
    for name in strays:
        write(tmp_path / name, "wget the files of the corpus\n")
    capsys.readouterr()
    assert entries.read(entry, tmp_path) == expected
    printed = "".join(capsys.readouterr())
    # 06 prints the list itself, and only its reader runs here.
    assert entry == "chats" or all(name in printed for name in strays)
    if entry in entries.corpus_stages:
        assert all(name in str(entries.result.metrics["skipped_files"]) for name in strays)


@pytest.mark.parametrize("entry", ["documents", "tasks", "chats"])
def test_a_folder_with_only_a_readme_holds_no_data(entries, tmp_path, entry):
    readme = write(tmp_path / "README.md", "Download the data first.\n")
    with pytest.raises(InputError, match="no data.*README.md"):
        entries.read(entry, tmp_path)
    assert entries.read("documents", readme) == ["Download the data first."]


@pytest.mark.parametrize("word", ["eval", "evaluation", "heldout", "held-out", "holdout"])
def test_other_words_for_held_out_data_are_splits_beside_train(entries, tmp_path, word):
    write(tmp_path / "set/train.csv", table(ROWS[:30]))
    held = write(tmp_path / f"set/{word}.csv", table(ROWS[30:]))
    rows = [(*row, "train" if n < 30 else word) for n, row in enumerate(ROWS)]
    marked = write(tmp_path / "marked.csv", table(rows, ("text", "label", "split")))
    for path in (tmp_path / "set", marked):
        assert entries.read("documents", path) == [text for text, _ in ROWS[:30]]
        (task,) = load_tasks(task_files(path))
        assert (len(task.languages["und"].train), len(task.languages["und"].test)) == (30, 6)
    assert entries.read("tasks", held) == ROWS[30:] and len(entries.read("documents", held)) == 6


@pytest.mark.parametrize("entry", ["documents", "01", "02", "chats"])
def test_rows_that_are_marked_as_test_are_not_trained_on(entries, tmp_path, entry):
    rows = [("a question of the test", "billing", "test"), *((*row, "train") for row in ROWS)]
    path = write(tmp_path / "a.csv", table(rows, ("text", "label", "split")))
    assert entries.read(entry, path) == entries.expected(entry)


def labels_of(tmp_path, labels, **options):
    rows = [(text, labels[n % len(labels)]) for n, (text, _) in enumerate(ROWS)]
    (task,) = load_tasks([write(tmp_path / "a.csv", table(rows))], **options)
    return task.labels, len(task.rows)


@pytest.mark.parametrize(
    ("labels", "option", "readings"),
    [
        (["007", "7", "8"], "label_match", {"exact": ["007", "7", "8"], "loose": ["007", "8"]}),
        (["IT", "it", "x"], "label_match", {"exact": ["IT", "it", "x"], "loose": ["IT", "x"]}),
        (["None", "a", "b"], "gaps", {"empty": ["a", "b", "None"], "None": ["a", "b"]}),
        (["a#b", "a#c"], "label_separator", {"none": ["a#b", "a#c"], "#": ["a", "b", "c"]}),
        (["1", "2", "1,2"], "label_separator", {"none": ["1", "2", "1,2"], ",": ["1", "2"]}),
        (
            ["No", "No, never", "Yes", "Yes, partly"],
            "label_separator",
            {"none": ["No", "No, never", "Yes", "Yes, partly"]},
        ),
    ],
)
def test_doubtful_labels_are_refused_and_both_readings_can_be_had(
    tmp_path, labels, option, readings
):
    with pytest.raises(InputError, match=f"a.csv.*{option}"):
        labels_of(tmp_path, labels)
    for value, expected in readings.items():
        assert labels_of(tmp_path, labels, **{option: value})[0] == expected


@pytest.mark.parametrize("gaps", ["auto", "NA"])
def test_every_word_for_a_gap_is_named_and_none_becomes_a_label_unasked(tmp_path, gaps):
    labels = ["a", "b", "NA", "#N/A", "NaN", "a"]
    with pytest.raises(InputError, match="a.csv, line .*gaps.*#N/A,NA,NaN"):
        labels_of(tmp_path, labels, gaps=gaps)
    assert labels_of(tmp_path, labels, gaps="#N/A,NA,NaN") == (["a", "b"], 18)
    assert labels_of(tmp_path, labels, gaps="#N/A,NaN,empty") == (["a", "b", "NA"], 24)


def test_labels_are_as_written_less_spaces_and_only_an_empty_cell_is_a_gap(tmp_path):
    assert labels_of(tmp_path, ["1.0", " 1 ", "1.5", "none", "1", ""]) == (["1", "1.5", "none"], 30)


@pytest.mark.parametrize("reply", ["our reply to", "ذَهَبَ وَلَدٌ مَعَ أَخِيهِ"])
def test_a_second_column_of_text_must_be_declared(entries, tmp_path, reply):
    rows = [(*row, f"{reply} {n}") for n, row in enumerate(ROWS)]
    path = write(tmp_path / "a.csv", table(rows, ("text", "label", "reply")))
    with pytest.raises(InputError, match="a.csv.*reply.*text_key.*pair_key"):
        entries.read("tasks", path)
    assert entries.read("tasks", path, text_key="text") == ROWS
    assert load_tasks([path], pair_key="reply")[0].kind.name == "pair"


WORD_ROWS = [(n, word, tag) for n in range(9) for word, tag in [("Nile", "N"), ("flows", "V")]]


@pytest.mark.parametrize(
    ("name", "data", "options", "layout"),
    [
        ("a.txt", "".join(f"__label__{y} {t}\n" for t, y in ROWS), {}, "fastText"),
        ("a.train", "".join(f"__label__{y} {t}\n" for t, y in ROWS), {}, "fastText"),
        ("nlu.yml", 'version: "3.1"\nnlu:\n- intent: greet\n  examples: |\n    - hi\n', {}, "Rasa"),
        ("a.csv", table(WORD_ROWS, ("Sentence #", "Word", "label")), {}, "one word per row"),
        ("a.csv", table(WORD_ROWS, ("sent_id", "w", "label")), {"text_key": "w"}, "word per row"),
    ],
    ids=["fastText", "fastText's own name", "Rasa", "words", "named words"],
)
def test_a_layout_that_is_not_read_is_named(entries, tmp_path, name, data, options, layout):
    path = write(tmp_path / name, data)
    for entry in ["tasks"] if name == "a.csv" else ["tasks", "predict"]:
        with pytest.raises(InputError, match=f"{name}.*{layout}"):
            entries.read(entry, path, **options)


@pytest.mark.parametrize(
    ("name", "key", "expected", "first"),
    [
        ("wikiextractor", "text", 3, "the sun and the moon and the rain and the star number 3482."),
        ("crawl.warc.wet.gz", "text", 3, "the comet and the moon and the moon and the star"),
        ("saved_dataset", "text", 20, "Report 0.\nThe river rose"),
        ("nested.jsonl", "translation.ar", 2, "القمر بعيد"),
        ("list.jsonl", "text", 2, "the sun and the moon and the comet and the moon number 8420\n"),
    ],
)
def test_ordinary_corpora(entries, shared, name, key, expected, first):
    texts = entries.read("documents", shared / "inputs/corpus" / name, text_key=key)
    assert len(texts) == expected and texts[0].startswith(first)


@pytest.mark.parametrize(
    ("name", "options", "kind", "rows", "labels"),
    [
        ("no-header.tsv", {"text_key": "1", "label_key": "2"}, "single", 48, 3),
        ("io-tags.conll", {}, "entities", 30, 3),
        ("label-columns.csv", {}, "multilabel", 48, 3),
        ("question-sentence.jsonl", {}, "pair", 60, 2),
        ("pairs.jsonl", {}, "pair", 60, 2),
        ("multi.csv", {}, "multilabel", 60, 3),
        ("multi-list.csv", {}, "multilabel", 60, 3),
        ("gaps-na.csv", {"gaps": "#N/A,NA,NaN"}, "single", 40, 2),
        ("hidden", {}, "single", 52, 2),
        ("ner.conll", {}, "entities", 20, 2),
    ],
)
def test_ordinary_tasks(shared, name, options, kind, rows, labels):
    (task,) = load_tasks(task_files(shared / "inputs/tasks" / name), **options)
    assert (task.kind.name, len(task.rows), len(task.labels)) == (kind, rows, labels)


@pytest.mark.parametrize(
    ("entry", "name", "named"),
    [
        ("predict", "table.txt", "text_key"),
        ("tasks", "no-header.tsv", "this file has no header"),
        ("tasks", "word-per-row.csv", "one word per row"),
        ("tasks", "fasttext.txt", "fastText"),
        ("tasks", "gaps-na.csv", "gaps"),
    ],
)
def test_ordinary_files_that_are_refused(entries, shared, entry, name, named):
    with pytest.raises(InputError, match=f"{name}.*{named}"):
        entries.read(entry, shared / "inputs/tasks" / name)


def test_an_ordinary_table_named_txt_is_labelled_by_its_column(entries, shared):
    texts = entries.read("predict", shared / "inputs/tasks/table.txt", text_key="Tweet")
    assert len(texts) == 48 and not any("\t" in text for text in texts)
