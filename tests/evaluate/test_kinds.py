"""Pairs, several labels, tagging and retrieval; joint training, further tests and the cache."""

import json
import zipfile
from unicodedata import normalize

import conllu
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from nawah_lib.cli import main
from nawah_lib.evaluate import (
    check_tasks,
    conclusion,
    evaluate_encoder,
    headline,
    methods,
    plot_downstream,
    score_predictions,
    study,
    write_model_card,
)
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.files import identify_all
from nawah_lib.evaluate.kinds import KINDS, PAIR
from nawah_lib.evaluate.rows import read_rows
from nawah_lib.evaluate.tagging import TaggingMethods
from nawah_lib.evaluate.tasks import load_tasks
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from tests.evaluate.test_evaluate import CPU, LIGHT, save_encoder, write_english, write_task
from tests.evaluate.test_tasks import ROWS, content, load, sizes, write

TUNED = LIGHT.replace(methods=["majority", "tfidf", "finetune"])


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("model"), knowing=True)


@pytest.fixture(autouse=True)
def no_png(monkeypatch):
    """Rendering is slow, and test_evaluate.py covers it."""
    monkeypatch.setattr(study, "save_figure", lambda *_: None)


def jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def answered(out, method="finetune"):
    answers = read_csv(out / "predictions.csv", dtype={"label": str, "prediction": str})
    return answers[answers.method == method].fillna({"label": "", "prediction": ""})


def written(task):
    return [task.written(i) for i in range(len(task.rows))]


@pytest.mark.parametrize(
    ("name", "kind", "labels"),
    [
        ("question-sentence.jsonl", "pair", ["0", "1"]),
        ("pairs.jsonl", "pair", ["0", "1"]),
        ("multi.csv", "multilabel", ["food", "sky", "sport"]),
        ("multi-list.csv", "multilabel", ["food", "sky", "sport"]),
        ("gaps-na.csv", "single", ["0", "1"]),
        ("hidden", "single", ["0", "1"]),
        ("ner.conll", "entities", ["B-LOC", "O"]),
    ],
)
def test_ordinary_files_are_the_tasks_that_they_look_like(shared, name, kind, labels):
    (task,) = load_tasks(check_tasks(shared / "inputs" / "tasks" / name))
    assert (task.kind.name, task.labels) == (kind, labels)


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
    assert load(path)[0].kind.name == "single"
    assert "only 'text' is read, though ['reply'] hold text" in capsys.readouterr().err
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


def test_a_mark_inside_a_label_divides_nothing_unless_it_is_named(tmp_path, capsys):
    labels = ["C#", "Arts, crafts", "FOOD#PRICE", "FOOD#TASTE", "[other]"]
    path = write(tmp_path / "t.csv", [(f"t{i}", label) for i, label in enumerate(labels * 8)])
    assert written(load(path)[0]) == labels * 8
    assert "'food#price' is read as one label" in capsys.readouterr().err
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
        found.append((task.labels, written(task), [row.text for row in task.rows], sizes(task)))
    assert found[0] == found[1] and found[0][0] == ["it's é", "أ ب"] and "en" in found[0][3]


def test_further_columns_leave_a_labelled_text_what_it_is(tmp_path):
    more = {"tokens": ["a", "b"], "tags": ["B-A", "O"], "is_duplicate": False}
    path = jsonl(tmp_path / "t.jsonl", [{"text": t, "intent": one, **more} for t, one in ROWS])
    assert content(load(path)[0]) == ROWS
    assert read_rows(str(path), label_key="tags")[0][:2] == ("a b", "B-A O")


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


def test_the_command_scores_the_help_desk_jointly_by_default(knowing, tmp_path):
    command = ["evaluate", str(knowing), "--out", str(tmp_path), "--methods", "majority"]
    for flags, sources in [([], {"ar+en"}), (["--no-joint"], {"ar", "en"})]:
        assert main([*command, *flags]) == 0
        table = read_csv(tmp_path / "downstream.csv")
        assert (set(table.task), set(table.train_language)) == ({"helpdesk"}, sources)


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


def write_xlsx(path, **sheets):
    def cell(value):
        text = f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return text if isinstance(value, str) else f"<c><v>{value}</v></c>"

    listed = "".join(f'<sheet name="{name}" sheetId="1" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{n}" Target="worksheets/{n}.xml" Type="x/worksheet"/>' for n in sheets
    )
    with zipfile.ZipFile(path, "w") as book:
        root = '<Relationship Id="a" Target="xl/workbook.xml" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"/>'
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        book.writestr("xl/workbook.xml", f"<workbook><sheets>{listed}</sheets></workbook>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            sheet = f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            book.writestr(f"xl/worksheets/{name}.xml", sheet)
    return path


def test_a_workbook_reads_as_its_table(tmp_path):
    rows = [(text, i % 2) for i, (text, _) in enumerate(ROWS)]
    sheet = [["A title"], ["النص", "Label"], *rows]
    (task,) = load(write_xlsx(tmp_path / "t.xlsx", notes=[["Read me"]], data=sheet))
    assert content(task) == [(text, str(label)) for text, label in rows]
    assert (task.name, task.rows[0].line) == ("t", 3)
    with pytest.raises(InputError, match="the sheets .'train', 'test'. all fit"):
        load(write_xlsx(tmp_path / "t.xlsx", train=sheet, test=sheet))
    (tmp_path / "t.xlsx").write_bytes((tmp_path / "t.xlsx").read_bytes()[:200])
    with pytest.raises(InputError, match="cannot be read as xlsx"):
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
    assert read_rows(str(path), label_key="2")[0].label == "N P"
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
    with pytest.raises(InputError, match="Set text_key"):
        read_rows(str(path))
    listed = jsonl(tmp_path / "t.jsonl", [{"tokens": ["a", "b"], "ner_tags": ["B-A", "O"]}])
    assert read_rows(str(listed))[0][:2] == ("a b", "B-A O")


def test_f1_of_sets_and_of_entities_equals_the_references_also_without_each_row():
    random = np.random.default_rng(0)
    flags = random.random((2, 12, 4)) < 0.4
    cells = np.array([["|".join(np.array([*"abcd"])[row]) for row in side] for side in flags])
    ours = KINDS["multilabel"].scores(cells[0], cells[1:])
    for average in ("macro", "micro"):
        assert ours[f"{average}_f1"].mean == pytest.approx(f1_score(*flags, average=average))
        expected = [f1_score(*np.delete(flags, i, axis=1), average=average) for i in range(12)]
        assert ours[f"{average}_f1"].left_out == pytest.approx(expected)
    assert KINDS["multilabel"].scores(np.array([""]), np.array([[""]]))["macro_f1"].mean == 0
    lengths, names = random.integers(1, 9, size=40), ["O", "O", "B-A", "I-A", "B-B", "I-B"]
    tags = [[random.choice(names, length).tolist() for length in lengths] for _ in range(2)]
    cells = np.array([[" ".join(sentence) for sentence in side] for side in tags])
    ours = KINDS["entities"].scores(cells[0], cells[1:])
    assert 0 < ours["entity_f1"].mean == pytest.approx(seqeval.f1_score(*tags))
    assert ours["entity_f1"].left_out[0] == pytest.approx(
        seqeval.f1_score(tags[0][1:], tags[1][1:])
    )
    assert ours["accuracy"].mean == pytest.approx(seqeval.accuracy_score(*tags))


def test_a_pair_task_needs_both_texts_and_is_saved_as_scored(tmp_path):
    model = save_encoder(tmp_path / "model", knowing=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, sep_token="ك0")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A ك0", "$A ك0 $B:1 ك0:1", [("ك0", 2)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        model_input_names=names,
    ).save_pretrained(model)
    pairs = np.random.default_rng(0).integers(30, size=(100, 2))
    rows = [(f"w{a}", f"w{b}", int(0 in (a % 3, b % 3))) for a, b in pairs]
    path = write(tmp_path / "t.csv", rows, ("sentence1", "sentence2", "label"))
    backbone = Backbone(str(model), 8, CPU)
    batch = backbone.pad(backbone.tokenize([("w1 w2", "w3"), ("w1", "w3")], ""))
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 1, 1], [0, 0, 1, 1, 0]]
    table = evaluate_encoder(model, path, TUNED, out=tmp_path, save_to=tmp_path)
    assert table.accuracy.iloc[-1] > 0.94  # Either text alone gives 78%.
    ours, stock = (
        answered(tmp_path),
        transformers.pipeline(
            model=str(tmp_path / "t-und"), task="text-classification", device="cpu"
        ),
    )
    theirs = pd.DataFrame(stock([{"text": rows[i][0], "text_pair": rows[i][1]} for i in ours.row]))
    assert list(theirs.label) == list(ours.prediction)
    assert list(theirs.score) == pytest.approx(list(ours.confidence), abs=2e-3)


def test_several_labels_are_learnt_judged_by_macro_f1_and_saved(knowing, tmp_path):
    numbers = np.random.default_rng(0).integers(12, size=(80, 2))
    rows = [(f"w{a} w{b}", ";".join("xyz"[n % 3] for n in (a, b))) for a, b in numbers]
    path = write(tmp_path / "t.csv", rows)
    table = evaluate_encoder(knowing, path, TUNED, out=tmp_path, save_to=tmp_path)
    assert table.macro_f1[0] < 0.7 < 0.9 < table.macro_f1[1:].min()
    assert list(headline(table)) == ["Fine-tune macro-F1: t", "TF-IDF macro-F1: t"]
    assert "in macro-F1" in conclusion(table)
    assert score_predictions(read_csv(tmp_path / "predictions.csv")).macro_f1.equals(table.macro_f1)
    ours = answered(tmp_path)
    stock = transformers.pipeline("text-classification", str(tmp_path / "t-und"), device="cpu")
    found = stock([rows[i][0] for i in ours.row], top_k=None)
    chosen = [sorted(one["label"] for one in own if one["score"] > 0.5) for own in found]
    assert list(map("|".join, chosen)) == list(ours.prediction)


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A byte-level model, and sentences in which a word's tag is that of its first letter."""
    folder, random = tmp_path_factory.mktemp("tagging"), np.random.default_rng(0)
    tags = {"nile": "B-LOC", "delta": "I-LOC", "flows": "O", "يجري": "O", "sami": "B-PER"}
    phrases = [["nile", "delta"], ["flows"], ["يجري"], ["sami"]]
    sentences = [
        [word for i in random.integers(4, size=size) for word in phrases[i]]
        for size in [30, *random.integers(2, 6, size=39)]
    ]
    blocks = ["".join(f"{word} {tags[word]}\n" for word in words) for words in sentences]
    (folder / "ner.conll").write_text("\n".join(blocks), "utf-8")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=42, special_tokens=["<s>", "<pad>"], show_progress=False
    )
    tokenizer.train_from_iterator(map(" ".join, sentences), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <s>", None, [("<s>", 0)])
    model = save_encoder(folder / "model")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>"
    ).save_pretrained(model)
    return model, folder / "ner.conll"


@pytest.mark.parametrize("length", [4, 16])
def test_a_long_sentence_loses_no_word_and_each_keeps_its_space(tagged, length):
    (task,), backbone = load(tagged[1]), Backbone(str(tagged[0]), length, CPU)
    windows = TaggingMethods(task, backbone, LIGHT, 0).tokens[0]
    words = task.rows[0].text.split()
    spaced = [words[0], *(f" {word}" for word in words[1:])]
    own = backbone.tokenizer(spaced, add_special_tokens=False).input_ids
    expected = [
        next(i for i in ids if backbone.tokenizer.convert_ids_to_tokens(i) != "Ġ") for ids in own
    ]
    assert [ids[place] for ids, places in windows for place in places] == expected
    assert all(len(ids) <= length and ids[0] == ids[-1] == 0 for ids, _ in windows)


def test_a_tagger_is_judged_by_entities_and_saved_as_a_stock_one(tagged, tmp_path):
    table = evaluate_encoder(*tagged, TUNED, out=tmp_path, save_to=tmp_path)
    assert table.entity_f1.min() > 0.9 and set(table.metric) == {"entity_f1"}
    assert "each word's commonest tag 100.0%" in conclusion(table)
    stock = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "ner-und")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "ner-und")
    encoded = tokenizer("nile delta sami", return_tensors="pt")
    numbers = stock(**encoded).logits[0].argmax(dim=1).tolist()
    tags = [stock.config.id2label[numbers[encoded.char_to_token(at)]] for at in (0, 5, 11)]
    assert tags == ["B-LOC", "I-LOC", "B-PER"]


def test_retrieval_is_top_1_by_the_cosine_of_mean_states(knowing, tmp_path):
    numbers = np.random.default_rng(0).integers(60, size=(12, 5))
    texts = [[" ".join(f"{stem}{n}" for n in row) for stem in "كw"] for row in numbers]
    path = write(
        tmp_path / "t.tsv", [("gap", ""), *texts, texts[0]], ("ar", "English"), delimiter="\t"
    )
    settings = LIGHT.replace(retrieval=path)
    assert check_tasks([], settings) == [str(path)]
    table = evaluate_encoder(knowing, [], settings, out=tmp_path)
    assert list(table.method) == ["tfidf", "probe_untrained", "probe"] * 2
    tuned = evaluate_encoder(knowing, [], settings.replace(methods=["tfidf", "finetune"]))
    assert list(tuned.method) == ["tfidf", "probe"] * 2
    assert list(headline(table)) == [
        f"{method} accuracy: t, {way}"
        for way in ("Arabic → English", "English → Arabic")
        for method in ("Encoder", "TF-IDF")
    ]
    model, tokenizer = (
        auto.from_pretrained(knowing)
        for auto in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    arabic, english = (
        torch.nn.functional.normalize(
            model(**tokenizer(list(side), return_tensors="pt"))[0].mean(1)
        )
        for side in zip(*texts, strict=True)
    )
    ours = answered(tmp_path, "probe")
    for source, cosines in [("ar", arabic @ english.T), ("en", english @ arabic.T)]:
        rows, nearest = ours[ours.train_language == source], (1 + cosines.argmax(dim=1)).tolist()
        assert list(rows.prediction.astype(int)) == [*nearest, nearest[0]]
        assert list(rows.label.astype(int)) == [*range(1, 13), 1]  # The copy's answer is the same.
    with pytest.raises(InputError, match="a column for each of two languages"):
        check_tasks([], LIGHT.replace(retrieval=write(path, ROWS, ("ar", "label"))))


def test_one_classifier_serves_all_languages_and_further_tests(knowing, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    (data / "dialects").mkdir(parents=True)
    for language in ("ar", "en"):
        write_task(data, language, "train", 64), write_task(data, language, "test", 40)
    write_task(tmp_path, "ar", "test", 12).rename(data / "dialects" / "toy-gulf-test.csv")
    seen = pd.read_csv(data / "toy-en-train.csv").to_numpy()[:2]
    other = write(tmp_path / "other.csv", [*seen, ("w57 w54", "=cmd")])
    arguments = [knowing, "--tasks", data, "--tests", f"mine={other}", "--out", out, "--save", out]
    options = ["--joint", "--seeds", "1", "--epochs", "1", "--methods", "tfidf", "finetune"]
    assert main(["evaluate", *map(str, arguments), *options]) == 0
    table = read_csv(out / "downstream.csv")
    assert set(table.train_language) == {"ar+en"} and set(table.train_examples) == {128}
    assert list(table.method) == ["tfidf", "tfidf_apart", "finetune"] * 4
    assert list(table.test_language[::3]) == ["ar", "en", "gulf", "mine"]
    assert table.accuracy.min() > 0.6 and table.accuracy[2::3].min() == 1
    assert table.test_in_train.iloc[-1] == 2
    assert "toy, Arabic + English → English" in list(headline(table))[2]
    assert (out / "toy" / "model.safetensors").is_file() and (out / "report.html").is_file()
    mine = answered(out).query("test_language == 'mine'")
    assert list(zip(mine.file, mine.line, strict=True)) == [(str(other), n) for n in (2, 3, 4)]
    assert mine.confidence.between(1 / 3, 1).all()
    with pytest.raises(InputError, match="has a test named 'en' already"):
        check_tasks(data, LIGHT.replace(tests={"en": other}))
    with pytest.raises(InputError, match="none of its labels is trained on"):
        check_tasks(data, LIGHT.replace(tests={"odd": write(other, [("w1", "odd")])}))


def test_a_further_test_joins_the_task_that_its_path_names(tmp_path):
    tests = ["a/matched-test.csv", "gulf/b-test.csv", "dialects/b-saudi-test.csv"]
    for name in ["a/train.csv", "b.csv", *tests]:
        write(tmp_path / name)
    found = {task.name: list(task.languages) for task in load(tmp_path)}
    assert found == {"a": ["matched", "und"], "b": ["gulf", "saudi", "und"]}


@pytest.mark.parametrize("names", [["majority"], ["probe"], ["probe_untrained", "tfidf"]])
def test_any_methods_are_scored_described_and_drawn(knowing, tmp_path, names):
    table = evaluate_encoder(
        knowing, write_english(tmp_path), LIGHT.replace(methods=names, seeds=2)
    )
    assert set(table.method) == set(names) and len(headline(table)) == 1
    assert "nan" not in conclusion(table) and "beats" not in conclusion(table)
    assert len(plot_downstream(table).axes[0].lines) == len(names)
    card = write_model_card(tmp_path, languages=["en"], facts={}, downstream=table)
    assert f"{100 * table.accuracy[0]:.1f} (" in card.read_text("utf-8")


def test_controls_are_made_again_only_when_something_that_they_depend_on_changes(
    knowing, tmp_path, monkeypatch
):
    made, run = [], methods.Methods._run
    monkeypatch.setattr(methods.Methods, "_run", lambda *a: made.append(a[1]) or run(*a))
    monkeypatch.setattr(methods, "PROBE_GRID", (1.0,))
    files, settings = write_english(tmp_path), LIGHT.replace(methods=["tfidf", "probe_untrained"])

    def score(model=knowing, settings=settings, **options):
        made.clear()
        table = evaluate_encoder(model, files, settings, cache=tmp_path / "cache", **options)
        return table, list(made)

    first, both = score()
    again, none = score(save_encoder(tmp_path / "other weights"))
    assert again.equals(first) and (both, none) == (["tfidf", "probe_untrained"], [])
    assert score(settings=settings.replace(max_length=4))[1] == ["probe_untrained"]
    assert score(save_encoder(tmp_path / "electra", "electra"))[1] == ["probe_untrained"]
    assert score(loader=transformers.AutoModel.from_pretrained)[1] == ["probe_untrained"]
    for path in (tmp_path / "cache").rglob("*.json"):
        path.write_text(path.read_text().replace("sport", "health"))
    assert score()[1] == both
    write_english(tmp_path, shift=1)
    assert score()[1] == both
    monkeypatch.setattr(methods, "current_code", lambda: {"library": "changed"})
    assert score()[1] == both
