import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy.special import expit, softmax
from sklearn.metrics import precision_recall_fscore_support

from nawah_lib.evaluate import report, score_predictions, write_model_card
from nawah_lib.evaluate.calibration import Calibration, calibrate
from nawah_lib.runs.csvfile import read_csv


@pytest.mark.parametrize("multi_label", [False, True])
def test_calibration_finds_the_temperature_that_drew_the_labels(multi_label):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(8000, 5))
    if multi_label:
        truth = random.random(logits.shape) < expit(logits)
        right = ((logits > 0) == truth).all(axis=1)
    else:
        truth = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
        right = logits.argmax(axis=1) == truth
    calibration = calibrate(3 * logits[:4000], truth[:4000])
    confidence, rejected = calibration.judge(3 * logits[4000:])
    assert calibration.temperature == pytest.approx(3, rel=0.06)
    assert confidence.mean() == pytest.approx(right[4000:].mean(), abs=0.025)
    assert rejected.mean() == pytest.approx(0.05, abs=0.015)


def test_a_text_between_two_labels_is_kept_and_one_like_none_is_rejected():
    confidence, rejected = Calibration(threshold=5).judge(
        np.array([[9, 9, *[0] * 8], [3, *[0] * 9], [103, *[100] * 9]])
    )
    assert confidence[0] < confidence[1]
    assert list(rejected) == [False, True, True]
    several = Calibration(threshold=0.5, multi_label=True)
    assert list(several.judge(np.array([[-9, -9], [-9, 9]]))[1]) == [True, False]


def test_a_few_right_answers_give_neither_certainty_nor_a_threshold():
    calibration = calibrate(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4))
    assert softmax(np.array([1, 0]) / calibration.temperature)[0] == pytest.approx(0.95, abs=1e-3)
    assert calibration.threshold == 0
    assert calibrate(np.zeros((0, 2)), np.zeros(0)).temperature == 1


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_threshold_keeps_its_false_alarm_rate_on_new_texts(multi_label):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(40_000, 3))
    truth = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    has = random.random(logits.shape) < expit(logits) if multi_label else np.eye(3)[truth] > 0
    fitted = calibrate(logits[:8000], (has if multi_label else truth)[:8000])
    point, new = fitted.operating_points[2]["0.05"], has[8000:, 2]
    flagged = fitted.probabilities(logits[8000:])[:, 2] > point["threshold"]
    assert flagged[~new].mean() == pytest.approx(0.05, abs=0.008)
    assert flagged[new].mean() == pytest.approx(point["recall"], abs=0.03)


def test_a_taggers_wrong_words_are_marked(written, tmp_path):
    errors = written(["O A B"], ["O B B"], "tagging", text="إلى <b>دبي غدا")[2]
    page = BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser")
    assert [mark.text for mark in page.find_all("mark")] == ["<b>دبيA → B"]
    assert list(errors.wrong_words) == ["<b>دبي: A → B"] and "83.3% of words right" in page.text


def test_a_distilled_models_card_has_its_lineage_and_no_masks(tmp_path):
    told = ["Distilled from a/b.", "Resumed from /home/alice/c."]
    path = write_model_card(tmp_path, languages=["ar"], facts={}, lineage=told, masked_head=False)
    text = path.read_text("utf-8")
    assert "fill-mask" not in text
    assert "head was not trained" in text and "SentenceTransformer(" in text
    assert "- Distilled from a/b.\n- Resumed from …/c.\n" in text


@pytest.fixture
def written(tmp_path, no_png):
    def write(labels, answers, kind="single", leaked=False, **more):
        run = {"task": "<i>t", "train_language": "ar", "test_language": "ar", "kind": kind}
        run |= {"row": range(len(labels)), "label": labels, "text": "t", "confidence": 0.5, **more}
        run |= {"file": "t.csv", "line": range(2, len(labels) + 2), "leaked": leaked}
        runs = [("tfidf", 1, labels), ("finetune", 1, answers), ("finetune", 2, labels)]
        rows = [pd.DataFrame({**run, "method": m, "seed": s, "prediction": p}) for m, s, p in runs]
        rows = pd.concat(rows, ignore_index=True)
        report.write_scores(tmp_path, score_predictions(rows), rows, with_examples=True)
        return [read_csv(tmp_path / f"{name}.csv") for name in ("classes", "confusions", "errors")]

    return write


def test_the_report_agrees_with_scikit_learn_and_keeps_text_as_text(written, tmp_path):
    random = np.random.default_rng(0)
    labels, answers = random.choice(["=a", "NA", "<b>"], 200), random.choice(["=a", "NA", "d"], 200)
    texts = [f"أين <script>بطاقتي {number}" for number in range(200)]
    confidence = random.random(200)
    classes, confusions, errors = written(labels, answers, text=texts, confidence=confidence)
    expected = precision_recall_fscore_support(
        labels, answers, labels=list(classes.label), zero_division=np.nan
    )
    assert set(classes.label) == {"=a", "NA", "<b>", "d"}
    np.testing.assert_allclose(classes[["precision", "recall", "f1", "examples"]].T, expected)
    assert confusions["count"].is_monotonic_decreasing
    for row in confusions.itertuples():
        assert row.count == np.sum((labels == row.label) & (answers == row.prediction))
        assert row.share_of_label == pytest.approx(row.count / np.sum(labels == row.label))
    wrong = [i for i in np.argsort(-confidence) if labels[i] != answers[i]]
    assert list(errors.text) == [texts[i] for i in wrong]
    assert confusions["count"].sum() == len(wrong)
    page = BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser")
    assert not page.find_all(["script", "b", "i"])
    assert "<i>t, Arabic: " in page.text
    assert page.find(dir="rtl").text == texts[wrong[0]]


@pytest.mark.parametrize("kind", ["multilabel", "tagging"])
def test_each_of_a_texts_labels_or_tags_counts(written, kind):
    join = ("|" if kind == "multilabel" else " ").join
    labels, answers = [["a", "b"], ["a"]], [["a", "c"], ["a"]]
    cells = [*map(join, labels)], [*map(join, answers)]
    classes, confusions, errors = written(*cells, kind, text=["t t", "t"])
    assert classes.set_index("label").f1.to_dict() == {"a": 1, "b": 0, "c": 0}
    assert list(confusions.prediction) == (["c"] if kind == "tagging" else [])
    assert list(errors.line) == [2]
    assert written([join(["a"])], [join(["a"])], kind)[2].empty


@pytest.mark.parametrize("kind", ["single", "multilabel", "tagging"])
def test_scores_by_label_leave_out_the_rows_that_leak_and_errors_keep_them(written, kind):
    labels, answers, leaked = [*"aaab"], [*"abba"], [True, True, False, False]
    classes, confusions, errors = written(labels, answers, kind, leaked)
    assert list(classes.f1) == [0, 0] and list(classes.examples) == [1, 1]
    assert confusions["count"].sum() == (0 if kind == "multilabel" else 2) and len(errors) == 3
    assert written(labels, answers, kind, leaked=True)[0].empty


def test_a_long_label_may_wrap_between_its_words_and_is_still_one_label(written, tmp_path):
    labels = ["card_payment_not_recognised", "lost or stolen card"]
    written(labels, labels[::-1])
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "card_<wbr>payment_<wbr>not_<wbr>recognised" in page
    assert f"2 labels: “{labels[0]}” and “{labels[1]}”" in page
