"""Long texts are read whole, and every reader of a classifier gives a text the same form."""

import json
import re
import shutil
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from bs4 import BeautifulSoup
from tokenizers import Tokenizer, models

from nawah_lib import Router
from nawah_lib.evaluate import evaluate_encoder, export_model, finetune, load_predictor, windows
from nawah_lib.evaluate.calibration import Calibration
from nawah_lib.evaluate.encoder import Backbone, embed
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.windows import Splitter, Windowing, upgrade_tokenizer
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.folder import load_tokenizer, tokenizer_fingerprint
from tests.evaluate.test_lineage import WORDS, small_bert, write_tokenizer
from tests.evaluate.toys import CPU, LIGHT, skip_png, write, write_english, write_task

pytestmark = pytest.mark.usefixtures("no_png")
HARMLESS, HATEFUL = [*WORDS, "كتب", "أين"], "أكره"
TUNED = LIGHT.replace(methods=["finetune"], epochs=6, noise=0, learning_rates=[5e-3])


def words(random, count, hateful=False):
    found = list(random.choice(HARMLESS, count))
    if hateful:
        found[random.integers(count)] = HATEFUL
    return " ".join(found)


def write_guard(folder, length, **counts):
    for seed, (split, count) in enumerate(counts.items()):
        random = np.random.default_rng(seed)
        rows = [(words(random, length, i % 2), ["fine", "hate"][i % 2]) for i in range(count)]
        write(folder / f"guard-{split}.csv", rows)
    return folder / "guard-*.csv"


@pytest.fixture(scope="module")
def lossless(tmp_path_factory):
    """A model of ours whose tokenizer has no normaliser."""
    write_tokenizer(folder := tmp_path_factory.mktemp("lossless"), [*HARMLESS, HATEFUL])
    model = small_bert()
    model.config.nawah_tokenizer_fingerprint = tokenizer_fingerprint(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def guard(lossless, tmp_path_factory):
    """A classifier that has seen only short texts, and its export."""
    folder = tmp_path_factory.mktemp("guard")
    task = write_guard(folder, 8, train=240, dev=100, test=20)
    with pytest.MonkeyPatch.context() as patch:
        skip_png(patch)
        evaluate_encoder(lossless, task, TUNED, out=folder / "scores", save_to=folder)
    export_model(folder / "guard-und", folder / "onnx", texts=["the dog", "the red fox ran"])
    return folder / "guard-und", folder / "onnx"


def manuals_server(folder):
    page, found = (Path(__file__).parents[2] / "docs/classifiers.md").read_text("utf-8"), {}
    code = next(
        one for one in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "onnxruntime" in one
    )
    exec(code.replace('"router/', f'"{folder.as_posix()}/'), found)
    return found["classify"]


@pytest.mark.parametrize("count", [0, 1, 20, 21, 24, 25, 300])
def test_windows_are_those_of_tokenizers_also_across_passages(lossless, count, monkeypatch):
    monkeypatch.setattr(windows, "_PASSAGE", 50)
    tokenizer, text = load_tokenizer(lossless), words(np.random.default_rng(0), count)
    splitter, oracle = Splitter(tokenizer, 3), load_tokenizer(lossless)
    if len(whole := oracle.encode(text, add_special_tokens=False)) > 20:
        whole.truncate(8, stride=4)
    whole = oracle.post_process(whole)
    expected = [row.ids for row in (whole, *whole.overflowing)]
    (sides,) = splitter.sides([text])
    assert [window.ids for window in splitter.split(sides, Windowing(20, 8, 4))] == expected


@pytest.mark.parametrize("lengths", [(3, 100), (100, 3), (60, 100), (0, 40)])
def test_no_token_of_a_pair_is_lost_and_a_short_side_is_in_every_window(lossless, lengths):
    sides = [list(range(1000 * n, 1000 * n + count)) for n, count in enumerate(lengths, 1)]
    found = list(Splitter(load_tokenizer(lossless), 3, True).split(sides, Windowing(20, 20, 10)))
    assert {one for window in found for one in window.ids} == {1, 2, *sides[0], *sides[1]}
    assert all(len(window.ids) <= 24 for window in found)
    if min(lengths) < 10:
        assert all(set(min(sides, key=len)) <= set(window.ids) for window in found)


@pytest.mark.parametrize("combine", ["mean", "max", "surest", "adaptive", "guard"])
def test_reading_a_few_windows_at_a_time_changes_nothing(lossless, combine, monkeypatch):
    random, table = np.random.default_rng(0), np.random.default_rng(1).normal(size=(400, 9)) / 3
    texts = [words(random, count) for count in (50, 2, 33, 1, 90, 3, 20)]
    splitter, how = Splitter(load_tokenizer(lossless), 3), Windowing(8, 8, 4, combine)
    how = replace(how, ordinary=0) if combine == "guard" else how

    def run(batch):
        return (table[batch["input_ids"]] * batch["attention_mask"][..., None]).sum(axis=1)

    whole = [
        np.stack([table[window.ids].sum(axis=0) for window in splitter.split(sides, how)])
        for sides in splitter.sides(texts)
    ]
    monkeypatch.setattr(windows, "_HELD", 3)
    monkeypatch.setattr(windows, "_BLOCK", 25)
    found, counts = splitter.read(texts, how, run, 2)
    np.testing.assert_allclose(found, list(map(how.combined, whole)))
    assert list(counts) == list(map(len, whole))


def test_by_default_a_topic_is_averaged_and_one_sentence_among_other_text_is_not():
    how, labels = Windowing(8, 8, combine="adaptive"), np.eye(10)
    topic = np.stack([4 * labels[0]] * 6 + [9 * labels[1], 4 * labels[2]])
    sentence = np.stack([1.5 * labels[0]] * 7 + [6 * labels[1]])
    assert [how.combined(one).argmax() for one in (topic, sentence)] == [0, 1]
    for way, wrong in [("surest", 1), ("mean", 0)]:
        other = replace(how, combine=way)
        assert [other.combined(one).argmax() for one in (topic, sentence)] == [wrong] * 2


def test_a_guards_probability_is_that_of_its_worst_window_however_sure_the_others_are():
    how = Windowing(8, 8, combine="guard", ordinary=0)
    for harmless, count, odds in [(0.7, 6, 6), (0.9999, 6, 6), (0.9999, 500, 20)]:
        each = np.log([[harmless, 1 - harmless]] * (count - 1) + [[0.03, 0.97]])
        assert np.exp(np.diff(how.combined(each))) == pytest.approx(0.97 / 0.03 / odds)


def test_a_text_that_shows_nothing_is_blank(guard):
    texts = ["\u200f", "ـــ", "\u200b ", "\ufeff", None, np.nan, HATEFUL]
    for folder in guard:
        answers = load_predictor(folder).predict(texts)
        assert list(answers.best_label) == [""] * 6 + ["hate"] and answers.rejected[:6].all()
    assert manuals_server(guard[1])("\u200f") == ("", True)


def test_each_reader_takes_a_column_with_gaps_or_no_rows_and_refuses_a_table(lossless, guard):
    table, encoder = pd.DataFrame({"text": ["the dog", None]}), load_predictor(lossless)
    backbone = Backbone(str(lossless), 32, CPU)
    vectors = partial(embed, backbone.build().model, backbone.tokenizer)
    router = Router({"dog": [], "fox": []}, encoder)
    for read in (load_predictor(guard[1]).predict, router.predict, encoder.vectors, vectors):
        assert [len(read(texts)) for texts in (table.text, table.text[:0])] == [2, 0]
        for wrong in (table, [7], [("a", "b", "c")]):
            with pytest.raises(InputError, match="texts"):
                read(wrong)


def test_one_hateful_sentence_decides_wherever_it_is_and_for_every_reader(guard):
    random = np.random.default_rng(9)
    filler, bad = words(random, 162), words(random, 8, hateful=True)
    texts = [f"{filler} {bad}", f"{bad} {filler}", f"{filler} {bad} {filler}", filler, bad]
    texts += [f"{words(random, 60)} {bad}", f"{filler} {words(random, 8)}"]
    expected = ["hate", "hate", "hate", "fine", "hate", "hate", "fine"]
    saved, exported = (load_predictor(folder).predict(texts) for folder in guard)
    assert list(saved.best_label) == list(exported.best_label) == expected
    assert [label for label, _ in map(manuals_server(guard[1]), texts)] == expected
    assert saved.windows[4] == 1 < saved.windows[3] < saved.windows[2]
    how = json.loads((guard[0] / "config.json").read_bytes())["nawah_windows"]
    card = (guard[0] / "README.md").read_text("utf-8")
    assert f"up to {how['longest']}," in card and f"windows of {how['length']} tokens" in card


def without_record(folder, copy, labels):
    """A guard as an earlier release, or someone else, would have left it."""
    config = json.loads((shutil.copytree(folder, copy) / "config.json").read_bytes())
    del config["nawah_windows"]
    config |= {"id2label": dict(enumerate(labels)), "label2id": None}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def sentences(count, hateful):
    random = np.random.default_rng(9)
    return [words(random, 8, hateful) for _ in range(count)]


def long_texts():
    """Long and hateful, long and harmless, short and harmless, short and hateful."""
    harmless, bad = sentences(80, False), " ".join(sentences(2, True))
    filler = " ".join(harmless)
    return [f"{filler} {bad} {harmless[0]}", filler, harmless[0], bad]


@pytest.mark.parametrize("labels", [("non-hateful", "hateful"), ("LABEL_0", "LABEL_1")])
def test_a_guard_with_no_record_is_known_by_its_labels_or_its_answers(
    guard, tmp_path, labels, monkeypatch
):
    # The toy tokenizer knows no others. Labels that tell outrank answers that would mislead.
    sample = sentences(100, hateful=labels[0] != "LABEL_0")
    monkeypatch.setattr("nawah_lib.evaluate.predictor.sample_sentences", lambda: sample)
    stored, texts = without_record(guard[0], tmp_path / "stored", labels), long_texts()
    expected = [labels[number] for number in (1, 0, 0, 1)]
    export_model(stored, tmp_path / "onnx", texts=texts[2:])
    for folder in (stored, tmp_path / "onnx"):
        found = load_predictor(folder).predict(texts)
        assert list(found.best_label) == expected
        before = load_predictor(guard[0]).predict(texts[2:])
        np.testing.assert_allclose(found.confidence[2:], before.confidence, atol=1e-4)
    assert [label for label, _ in map(manuals_server(tmp_path / "onnx"), texts)] == expected
    assert load_predictor(stored, harmless_label="none").predict(texts).best_label[0] == labels[0]


def test_windows_that_disagree_are_rejected_until_the_harmless_label_is_named(
    guard, tmp_path, nawah, monkeypatch
):
    mixed = sentences(50, False) + sentences(50, True)
    monkeypatch.setattr("nawah_lib.evaluate.predictor.sample_sentences", lambda: mixed)
    stored, texts = without_record(guard[0], tmp_path / "stored", "ab"), long_texts()
    assert list(load_predictor(stored).predict(texts[1:]).best_label) == [*"aab"]
    export_model(stored, tmp_path / "onnx", texts=texts)
    assert manuals_server(tmp_path / "onnx")(texts[0]) == ("", True)
    (file := tmp_path / "in.txt").write_text("\n".join(texts), "utf-8")
    for folder in (stored, tmp_path / "onnx"):
        command = ["predict", folder, file, "-o", out := tmp_path / f"{folder.name}.csv"]
        assert "--harmless-label" in nawah(*command)
        table = read_csv(out).fillna("")
        assert list(table.best_label) == ["", *"aab"] and table.rejected[0] and table.windows[0] > 1
        assert "['a', 'b']" in nawah(*command, "--harmless-label", "c", status=1)
        nawah(*command, "--harmless-label", "a")
        assert list(read_csv(out).best_label) == [*"baab"]


def test_a_guard_flags_at_its_stated_rate_of_false_alarms(guard, tmp_path, nawah):
    dev, out = guard[0].with_name("guard-dev.csv"), tmp_path / "out.csv"
    flags = ["--flag", "hate", "--false-alarm-rate"]
    for folder in guard:
        said = nawah("predict", folder, dev, "-o", out, *flags, 0.11, "--probabilities")
        table, point = read_csv(out), load_predictor(folder).operating_point("hate", 0.1)
        others = table[table.label == "fine"]
        # The fifth highest of 50 is the threshold, and rounding may put it on either side.
        assert others.flagged.sum() in (4, 5) and "at most 10.0%" in said
        assert others.probability_hate.nlargest(5).min() == pytest.approx(point["threshold"], 1e-3)
        assert table.flagged[table.label == "hate"].mean() == point["recall"]
        np.testing.assert_allclose(table.probability_hate + table.probability_fine, 1)
    assert f"| hate | 10% | {point['threshold']:.6g} |" in (guard[0] / "README.md").read_text(
        "utf-8"
    )
    blank = load_predictor(guard[1]).predict([" "], flag="hate").iloc[0]
    assert np.isnan(blank.probability_hate) and not blank.flagged
    for wrong, message in [
        ([*flags, 0.001], "The lowest fitted rate is 0.02"),
        ([*flags, 5], "write 0.05"),
        (["--flag", "Hate"], "['fine', 'hate']"),
        (["--false-alarm-rate", 0.1], "--flag"),
    ]:
        assert message in nawah("predict", guard[1], dev, "-o", out, *wrong, status=1)


def test_a_guards_thresholds_hold_on_long_dev_texts(lossless, tmp_path, monkeypatch):
    write_guard(tmp_path, 8, train=240, test=20)
    random = np.random.default_rng(2)
    dev = [(words(random, 8 + i % 50, i % 2), ["fine", "hate"][i % 2]) for i in range(200)]
    monkeypatch.setattr("nawah_lib.evaluate.long_texts.is_clearly_above", lambda *_: False)
    write(tmp_path / "guard-dev.csv", dev)
    evaluate_encoder(lossless, tmp_path / "guard-*", TUNED, save_to=tmp_path / "saved")
    model = load_predictor(tmp_path / "saved/guard-und")
    found = model.predict([text for text, _ in dev], flag="hate", false_alarm_rate=0.1)
    assert model.config["nawah_windows"]["combine"] == "guard" and found.windows.max() > 1
    tenth = found.probability_hate[::2].nlargest(10).min()
    assert tenth == pytest.approx(model.operating_point("hate", 0.1)["threshold"], 1e-3)


def test_a_dev_label_that_training_lacks_leaves_confidence_as_it_is(knowing, tmp_path):
    files, found = write_english(tmp_path), []
    dev = read_csv(write_task(tmp_path, "en", "dev", 50)).to_numpy().tolist()
    for extra in ([], [("w58 w59 w57", "other")]):
        tasks = [*files, write(tmp_path / "toy-en-dev.csv", dev + extra)]
        settings = LIGHT.replace(methods=["tfidf", "probe"])
        evaluate_encoder(knowing, tasks, settings, out=(out := tmp_path / f"out{len(extra)}"))
        found.append(read_csv(out / "predictions.csv").groupby("method").confidence.mean())
    np.testing.assert_allclose(*found, atol=0.01)


def test_the_page_names_the_model_its_size_and_its_threshold(guard):
    page = BeautifulSoup(
        guard[0].with_name("scores").joinpath("report.html").read_bytes(), "html.parser"
    ).text
    model = transformers.AutoModelForSequenceClassification.from_pretrained(guard[0])
    assert re.search(r"The model is …/lossless\d*, with [\d,]+ parameters", page)
    assert f"It has {model.num_parameters():,} parameters" in page
    assert f"threshold {model.config.nawah_calibration['threshold']:.4f}" in page
    least = float(re.search(r"a confidence below ([\d.]+)%", page)[1]) / 100
    logits = np.log([[one, 1 - one] for one in (least - 1e-3, min(least + 1e-3, 1 - 1e-9))])
    fitted = Calibration(1, model.config.nawah_calibration["threshold"])
    assert list(fitted.judge(logits)[1]) == [True, False]


def test_the_ordinary_label_is_found_however_rare_the_other_is():
    labels, how = (np.arange(300) < 9).astype(int), Windowing(8, 8)
    drifted = labels * (np.arange(300) % 3 == 0)
    assert how.with_ordinary(np.eye(2)[drifted], labels).ordinary == 0
    assert how.with_ordinary(np.eye(2)[labels], labels).ordinary is None


def test_training_and_scoring_read_past_max_length_and_predict_agrees(lossless, tmp_path):
    task = write_guard(tmp_path, 40, train=120, dev=20, test=40)
    places = {"out": tmp_path / "out", "save_to": tmp_path / "saved"}
    table = evaluate_encoder(lossless, task, TUNED.replace(max_length=16, batch_size=8), **places)
    assert table.accuracy[0] > 0.9  # The first 14 tokens allow 68%.
    scored = read_csv(tmp_path / "out/predictions.csv")
    texts = read_csv(tmp_path / "guard-test.csv").text
    found = load_predictor(tmp_path / "saved/guard-und").predict(texts)
    assert list(found.best_label) == list(scored.prediction) and found.windows.min() > 1
    np.testing.assert_allclose(found.confidence, scored.confidence, atol=1e-3)


def test_the_mean_decides_where_a_label_lies_in_the_whole_text(knowing, tmp_path):
    random = np.random.default_rng(0)

    def text(label, length):
        # A long text has one stretch of the other label, and elsewhere leans to its own.
        own = (
            [label] * 4 if length == 4 else [1 - label] * 10 + [label, label, label, 1 - label] * 15
        )
        return " ".join(f"w{3 * random.integers(20) + one}" for one in own)

    for split, length in [("train", 4), ("dev", 70), ("test", 70)]:
        write(tmp_path / f"t-{split}.csv", [(text(i % 2, length), i % 2) for i in range(30)])
    table = evaluate_encoder(
        knowing, tmp_path / "t-*", LIGHT.replace(methods=["probe", "finetune"])
    )
    assert table.chosen[1].endswith("windows=adaptive") and table.accuracy.min() > 0.9


def test_a_step_on_long_texts_holds_few_windows_and_gives_the_same_weights(lossless, monkeypatch):
    backbone, random = Backbone(str(lossless), 10, CPU), np.random.default_rng(0)
    examples = backbone.windows([words(random, count) for count in (200, 3)])

    def tuned():
        head, sizes = Linear(np.eye(2, 16), np.zeros(2)), []
        model = finetune.LinearClassifier(backbone.build(), head)
        model.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
        finetune.fine_tune(
            model, backbone, examples, np.arange(2), LIGHT, learning_rate=1e-3, seed=0
        )
        return max(sizes), model.weight.detach(), model.body.embeddings.LayerNorm.weight.detach()

    held, *weights = tuned()
    monkeypatch.setattr(finetune, "_HELD", 1000)
    everything, *expected = tuned()
    assert held == 8 < 40 < everything
    torch.testing.assert_close(weights, expected)


def test_a_giant_line_is_never_encoded_or_run_whole(guard):
    predictor, text, seen = load_predictor(guard[1]), "the red fox " * 2**14 + "x" * 2**14, []

    def run(batch):
        seen.append(batch["input_ids"].size)
        return np.zeros((len(batch["input_ids"]), 2), np.float32)

    tracemalloc.start()
    answers = replace(predictor, run=run).predict([text])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answers.windows[0] > 2**13 and max(seen) <= 2 * windows._BLOCK
    assert peak < 6 * len(text)  # A list of its ids would take 10 bytes a character.


def test_embed_reads_the_end_of_a_long_text_and_takes_one_text_as_one(lossless):
    model = transformers.AutoModelForMaskedLM.from_pretrained(lossless)
    tokenizer = transformers.AutoTokenizer.from_pretrained(lossless, model_max_length=16)
    start = words(np.random.default_rng(0), 30)
    first, second, short = embed(model, tokenizer, [f"{start} dog", f"{start} fox", "the dog"])
    assert not torch.allclose(first, second, atol=1e-4)
    states = model.bert(**tokenizer("the dog", return_tensors="pt"))[0].mean(dim=1)
    torch.testing.assert_close(short[None], torch.nn.functional.normalize(states))
    torch.testing.assert_close(embed(model, tokenizer, "the dog"), short[None])


PLAIN = "أين كتب أكره dog"
TYPED = ["أَيْنَ كَتَبَ أَكْرَهُ dog", "أيـــن كتب أكـره dog", "ﺃﻳﻦ ﻛﺘﺐ ﺃﻛﺮﻩ dog"]
TYPED += [PLAIN.replace(" ", "\xa0"), f" \u200f{PLAIN}\n", normalize("NFD", PLAIN)]


def test_a_classifiers_tokenizer_gains_the_normal_form_but_no_first_space(lossless, guard):
    expected = load_tokenizer(lossless).encode(PLAIN).ids
    assert all(load_tokenizer(lossless).encode(text).ids != expected for text in TYPED)
    stock = transformers.AutoTokenizer.from_pretrained(guard[0])
    alone = Tokenizer.from_file(str(guard[1] / "tokenizer.json"))
    for text in (PLAIN, *TYPED):
        assert stock(text).input_ids == alone.encode(text).ids == expected
        assert Backbone(str(lossless), 32, CPU).windows([text])[0][0].ids == expected


def test_someone_elses_tokenizer_keeps_the_normal_form_when_it_is_saved(tmp_path):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *HARMLESS, HATEFUL]
    vocabulary = {name: number for number, name in enumerate(names)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(tmp_path / "bert")
    small_bert().save_pretrained(tmp_path / "bert")
    task = write_guard(tmp_path, 4, train=20, dev=4, test=4)
    evaluate_encoder(tmp_path / "bert", task, TUNED.replace(epochs=1), save_to=tmp_path)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "guard-und")
    expected = [2, *map(vocabulary.get, PLAIN.split()), 3]
    assert stock(TYPED).input_ids == [expected] * len(TYPED)
    assert stock("dog", "fox").token_type_ids == [0, 0, 0, 1, 1]


def test_a_stored_classifier_keeps_its_answers_and_its_export_gives_them(lossless, guard, tmp_path):
    stored = shutil.copytree(guard[0], tmp_path / "stored")
    shutil.copy(lossless / "tokenizer.json", stored)
    config = json.loads((stored / "config.json").read_bytes())
    del config["nawah_windows"], config["nawah_tokenizer_fingerprint"]
    (stored / "config.json").write_text(json.dumps(config))
    texts = [*TYPED, "كت\u0651\u064eب"]
    # Earlier releases stripped a text, and composed it if that made it shorter.
    tidy = [min(text.strip(), normalize("NFC", text.strip()), key=len) for text in texts]
    before = transformers.pipeline("text-classification", model=str(stored), device="cpu")(tidy)
    export_model(stored, tmp_path / "onnx", texts=texts[:2])
    for folder in (stored, tmp_path / "onnx"):
        found = load_predictor(folder).predict(texts)
        np.testing.assert_allclose(found.confidence, [one["score"] for one in before], atol=1e-4)
    long = [f"{'the dog ' * 70}{end}" for end in (HATEFUL, "fox")]
    saved, exported = (load_predictor(one).read(long) for one in (stored, tmp_path / "onnx"))
    assert saved[1].min() > 1 and np.abs(saved[0][0] - saved[0][1]).max() > 0.1
    np.testing.assert_allclose(exported[0], saved[0], atol=1e-3)
    labels = load_predictor(stored).predict(long).best_label
    assert [label for label, _ in map(manuals_server(tmp_path / "onnx"), long)] == list(labels)
    alone = Tokenizer.from_file(str(tmp_path / "onnx/tokenizer.json"))
    for text, old in zip(texts, tidy, strict=True):
        assert alone.encode(text).ids == load_tokenizer(lossless).encode(old).ids


def test_a_stored_classifier_keeps_its_tokens_for_runs_of_spaces():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    tokenizer.add_tokens(["  "])  # As ModernBERT has
    upgrade_tokenizer(tokenizer, {"architectures": ["ModernBertForSequenceClassification"]})
    assert Tokenizer.from_str(tokenizer.to_str()).encode(" a  a ").ids == [1, 2, 1]
