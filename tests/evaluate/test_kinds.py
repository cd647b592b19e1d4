"""Pairs, several labels, tagging and retrieval; joint training and further tests."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities
from seqeval.scheme import BILOU, IOB2, IOE2, Tokens
from sklearn.metrics import f1_score
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from nawah_lib.cli import main
from nawah_lib.evaluate import (
    DownstreamSettings,
    check_tasks,
    conclusion,
    evaluate_encoder,
    export_model,
    headline,
    plot_downstream,
    score_predictions,
    write_model_card,
)
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.entities import SCHEME_KEY, Scheme, as_iobes, entities
from nawah_lib.evaluate.kinds import KINDS
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.predictor import load_predictor
from nawah_lib.evaluate.rows import read_rows
from nawah_lib.evaluate.tasks import load_tasks
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from tests.evaluate.toys import CPU, LIGHT, save_encoder, write, write_english, write_task

pytestmark = pytest.mark.usefixtures("no_png")
TUNED = LIGHT.replace(methods=["majority", "tfidf", "finetune"])


def answered(out, method="finetune"):
    answers = read_csv(out / "predictions.csv", dtype={"label": str, "prediction": str})
    return answers[answers.method == method].fillna({"label": "", "prediction": ""})


def test_the_command_scores_the_help_desk_jointly_by_default(knowing, tmp_path):
    command = ["evaluate", str(knowing), "--out", str(tmp_path / "out"), "--methods", "majority"]
    for flags, sources in [([], {"ar+en"}), (["--no-joint"], {"ar", "en"})]:
        assert main([*command, *flags]) == 0
        table = read_csv(tmp_path / "out/downstream.csv")
        assert (set(table.task), set(table.train_language)) == ({"helpdesk"}, sources)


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
    batch = backbone.pad([one for (one,) in backbone.windows([("w1 w2", "w3"), ("w1", "w3")])])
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
    assert "% macro-F1" in conclusion(table)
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
    (task,), backbone = load_tasks([str(tagged[1])]), Backbone(str(tagged[0]), length, CPU)
    (windows,) = backbone.windows([task.rows[0].text], by_word=True)
    words = task.rows[0].text.split()
    spaced = [words[0], *(f" {word}" for word in words[1:])]
    own = transformers.AutoTokenizer.from_pretrained(tagged[0])(
        spaced, add_special_tokens=False
    ).input_ids
    expected = [
        next(i for i in ids if backbone.tokenizer.convert_ids_to_tokens(i) != "Ġ") for ids in own
    ]
    assert [ids[place] for ids, places, *_ in windows for place in places] == expected
    assert all(len(ids) <= length and ids[0] == ids[-1] == 0 for ids, *_ in windows)


def test_a_tagger_is_judged_by_entities_and_saved_as_a_stock_one(tagged, tmp_path):
    table = evaluate_encoder(*tagged, TUNED, out=tmp_path, save_to=tmp_path)
    assert table.entity_f1.min() > 0.9 and set(table.metric) == {"entity_f1"}
    assert table.entity_f1[0] == 1 and "% entity F1" in conclusion(table)
    stock = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "ner-und")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "ner-und")
    encoded = tokenizer("nile delta sami", return_tensors="pt")
    numbers = stock(**encoded).logits[0].argmax(dim=1).tolist()
    tags = [stock.config.id2label[numbers[encoded.char_to_token(at)]] for at in (0, 5, 11)]
    assert tags == ["B-LOC", "I-LOC", "B-PER"]


def test_entities_are_seqevals_for_any_run_of_tags():
    names = ["O", "A", *(f"{mark}-{kind}" for mark in "BIESLU" for kind in "AB")]
    for tags in np.random.default_rng(0).choice(names, (300, 6)).tolist():
        assert entities(tags) == get_entities(list(map(as_iobes, tags)))


@pytest.mark.parametrize(("marks", "scheme"), [("BI", IOB2), ("IE", IOE2), ("BILU", BILOU)])
def test_decoding_finds_the_best_of_the_sequences_that_seqeval_reads_whole(marks, scheme):
    labels = ["O", *(f"{mark}-{kind}" for mark in marks for kind in "AB")]

    def is_whole(tags):
        found = Tokens(list(tags), scheme).entities
        return sum(one.end - one.start for one in found) == len(tags) - tags.count("O")

    legal = [tags for tags in product(labels, repeat=3) if is_whole(tags)]
    ours, numbers = Scheme.of(legal), np.vectorize(labels.index)(legal)
    assert ours == ("B" in marks, marks != "BI")
    for logits in np.random.default_rng(0).normal(size=(50, 3, len(labels))):
        best = numbers[logits[np.arange(3), numbers].sum(axis=1).argmax()]
        assert list(ours.decode(logits, labels)) == list(best)


def test_tags_that_may_start_inside_an_entity_are_not_constrained():
    assert not any(Scheme.of([["I-A", "B-A", "O", "I-B"]])) and not any(Scheme.of([["A", "O"]]))


def test_the_cards_and_the_manuals_calls_give_a_taggers_score(tagged, tmp_path):
    (task,), random = load_tasks([str(tagged[1])]), np.random.default_rng(0)
    # Some tags are wrong, so that the score is one that another reading would miss.
    lines = tagged[1].read_text("utf-8").splitlines()
    lines = [f"{one.split()[0]} B-PER" if one and random.random() < 0.2 else one for one in lines]
    (test := tmp_path / "ner-test.conll").write_text("\n".join(lines), "utf-8")
    shutil.copy(tagged[1], tmp_path / "ner-train.conll")
    settings = TUNED.replace(methods=["finetune"])
    table = evaluate_encoder(tagged[0], tmp_path / "ner-*.conll", settings, save_to=tmp_path / "s")
    export_model(saved := tmp_path / "s/ner-und", tmp_path / "onnx", texts=["nile delta", "sami"])
    gold = [row.label.split() for row in read_rows(str(test))]
    texts = [" " + row.text.replace(" ", "  ") for row in task.rows]
    card = (saved / "README.md").read_text("utf-8")
    manual = (Path(__file__).parents[2] / "docs/classifiers.md").read_text("utf-8")
    (on_card,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    in_manual = re.search(r"### Taggers\s+```python\n(.*?)```", manual, re.DOTALL)[1]
    for code, folder in [(on_card, saved), (in_manual, tmp_path / "onnx")]:
        code = re.sub(r'load_predictor\(".*?"\)', "load_predictor(folder)", code)
        exec(re.sub(r'\[".*?"\]', "texts", code), found := {"folder": folder, "texts": texts})
        tags = [["O"] * len(one) for one in gold]
        for text, own, listed in zip(texts, tags, found["entities"], strict=True):
            for start, end, label in (one.values() for one in listed):
                first, count = len(text[:start].split()), len(text[start:end].split())
                own[first : first + count] = [f"B-{label}", *[f"I-{label}"] * (count - 1)]
                assert text[start - 1] == " " != text[start] and not text[end : end + 1].strip()
        assert 0 < seqeval.f1_score(gold, tags) == pytest.approx(table.entity_f1_all[0], abs=1e-5)
        assert table.entity_f1_all[0] < 1 < found["answers"].windows[0]
    (tmp_path / "in.txt").write_text("sami nile delta\n\n", "utf-8")
    assert (
        main(["predict", str(saved), str(tmp_path / "in.txt"), "-o", str(tmp_path / "o.csv")]) == 0
    )
    full, blank = map(json.loads, read_csv(tmp_path / "o.csv").entities)
    assert (full[-1], blank) == ({"start": 5, "end": 15, "label": "LOC"}, [])


def test_predict_decodes_a_weak_tagger_as_it_was_scored_and_an_older_one_as_before(
    tagged, tmp_path
):
    # A random head, which hardly learns, has best tags that are often illegal.
    settings = LIGHT.replace(methods=["finetune"], learning_rates=[1e-9])
    with pytest.MonkeyPatch.context() as patch:
        head = Linear(np.random.default_rng(0).normal(size=(4, 16)), np.zeros(4))
        patch.setattr("nawah_lib.evaluate.methods.fit_probe", lambda *_: head)
        evaluate_encoder(*tagged, settings, out=tmp_path / "out", save_to=tmp_path)
    scored, (task,) = read_csv(tmp_path / "out/predictions.csv"), load_tasks([str(tagged[1])])
    texts, predictor = [task.rows[i].text for i in scored.row], load_predictor(tmp_path / "ner-und")
    assert list(predictor.predict(texts).prediction) == list(scored.prediction)
    assert Scheme.of(map(str.split, scored.prediction)).opens
    del predictor.config[SCHEME_KEY]
    stock = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "ner-und")
    encoded = transformers.AutoTokenizer.from_pretrained(tmp_path / "ner-und")(
        "nile delta sami", return_tensors="pt"
    )
    numbers = stock(**encoded).logits[0].argmax(dim=1).tolist()
    tags = [stock.config.id2label[numbers[encoded.char_to_token(at)]] for at in (0, 5, 11)]
    assert predictor.predict(["nile delta sami"]).prediction[0] == " ".join(tags)
    assert list(predictor.predict(texts).prediction) != list(scored.prediction)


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
        check_tasks(
            [], LIGHT.replace(retrieval=write(path, [("w1", "a"), ("w2", "b")], ("ar", "label")))
        )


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
    assert table.accuracy_all.min() > 0.6 and table.accuracy[2::3].min() == 1
    assert table.test_in_train.iloc[-1] == 2
    assert "toy, Arabic + English → English" in list(headline(table))[2]
    assert (out / "toy" / "model.safetensors").is_file() and (out / "report.html").is_file()
    mine = answered(out).query("test_language == 'mine'")
    assert list(zip(mine.file, mine.line, strict=True)) == [("…/other.csv", n) for n in (2, 3, 4)]
    assert mine.confidence.between(1 / 3, 1).all()
    with pytest.raises(InputError, match="has a test named 'en' already"):
        check_tasks(data, LIGHT.replace(tests={"en": other}))
    with pytest.raises(InputError, match="other.csv: no test label"):
        check_tasks(data, LIGHT.replace(tests={"odd": write(other, [("w1", "odd")])}))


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


def test_bare_tags_are_entities_of_the_io_scheme():
    truth, answers = ["PER PER O LOC", "LOC ORG O"], ["PER O O LOC", "LOC ORG O"]
    as_bio = [[["B-PER", "I-PER", "O", "B-LOC"], ["B-LOC", "B-ORG", "O"]]]
    as_bio += [[["B-PER", "O", "O", "B-LOC"], ["B-LOC", "B-ORG", "O"]]]
    ours = KINDS["entities"].scores(np.array(truth), np.array([answers]))
    assert ours["entity_f1"].mean == pytest.approx(seqeval.f1_score(*as_bio)) == 0.75


def test_a_file_of_io_tags_is_judged_by_entity_f1(shared, knowing):
    settings = LIGHT.replace(methods=["majority"])
    table = evaluate_encoder(knowing, shared / "inputs/tasks/io-tags.conll", settings)
    assert list(table.metric) == ["entity_f1"] and table.entity_f1[0] > 0


def test_one_epoch_on_few_rows_is_no_worse_than_the_probe(shared, tmp_path):
    task, model = shared / "inputs/tasks/gaps.csv", save_encoder(tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(vocab_size=40, special_tokens=["<unk>", "<pad>"])
    tokenizer.train_from_iterator(task.read_text("utf-8").splitlines(), trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>"
    ).save_pretrained(model)
    settings = DownstreamSettings(methods=["probe", "finetune"], epochs=1)
    probe, tuned = evaluate_encoder(model, task, settings).accuracy
    assert tuned >= probe > 0.6
