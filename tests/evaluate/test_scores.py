import re

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nawah_lib.evaluate import conclusion, headline, write_model_card
from nawah_lib.evaluate.linear import fit_probe, fit_tfidf
from nawah_lib.evaluate.scores import (
    COLUMNS,
    plot_downstream,
    score_predictions,
    score_table,
)

RELEASED = COLUMNS[: COLUMNS.index("test_in_train") + 1]


def predictions(truth, leaked=False, task="toy", **methods):
    """A table like predictions.csv, from each method's (seeds, rows) answers."""
    methods = {"majority": [truth * 0 + 1], "tfidf": [truth * 0 + 1], **methods}
    runs = [(m, seed, run) for m, own in methods.items() for seed, run in enumerate(own)]
    names, seeds, answers = zip(*runs, strict=True)
    return pd.DataFrame(
        {
            **{"task": task, "train_language": "en", "test_language": "en"},
            "method": np.repeat(names, len(truth)),
            "seed": np.repeat(seeds, len(truth)),
            "row": np.tile(np.arange(len(truth)), len(runs)),
            "label": np.tile(truth, len(runs)),
            "prediction": np.concatenate(answers),
            "leaked": np.resize(leaked, len(runs) * len(truth)),
        }
    )


def scored(*arguments, **methods):
    table = score_predictions(predictions(*arguments, **methods))
    return table.assign(test_in_train=table.test_leaked, unpaired=False)


def summarise(truth, runs, **others):
    return scored(truth, probe=runs, **others).set_index("method").loc["probe"]


def right(*counts):
    """Runs that each get their first so many of 200 rows right, where every label is 0."""
    return np.stack([np.arange(200) >= count for count in counts]).astype(int)


ZEROS = np.zeros(200, int)


def noisy(truth, share, random):
    return np.where(random.random(len(truth)) < share, random.integers(7, size=len(truth)), truth)


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    truth = random.choice([0, 1, 2, 4], size=60, p=[0.6, 0.2, 0.1, 0.1])
    runs = np.stack([noisy(truth, 0.3, random) for _ in range(3)])
    summary = summarise(truth, runs)
    f1 = np.mean([f1_score(truth, run, average="macro") for run in runs]).round(6)
    assert summary["accuracy"] == np.mean([accuracy_score(truth, r) for r in runs]).round(6)
    assert summary["macro_f1"] == pytest.approx(f1)


def test_one_runs_interval_is_the_binomial_one():
    summary = summarise(ZEROS, right(140))
    expected = tuple(binomtest(140, 200).proportion_ci(method="wilson"))
    assert (summary.accuracy_low, summary.accuracy_high) == pytest.approx(expected, abs=0.002)


def test_seeds_that_disagree_widen_the_interval():
    summary = summarise(ZEROS, right(40, 100, 160))
    assert summary["accuracy_low"] < 0.3 < 0.7 < summary["accuracy_high"]


def test_the_gain_is_paired_and_allows_for_the_number_of_tests():
    runs = {"probe": right(108, 108), "probe_untrained": right(100, 100)}
    summary = summarise(ZEROS, runs["probe"], probe_untrained=runs["probe_untrained"])
    assert summary["gain"] == pytest.approx(0.04)
    assert summary["accuracy_low"] < 0.5  # Apart, the two intervals would show nothing.
    assert 0 < summary["gain_low"] < 0.04 < summary["gain_high"] < 0.08
    many = pd.concat(predictions(ZEROS, task=f"task {i}", **runs) for i in range(8))
    assert score_predictions(many).gain_low.max() < 0


def test_a_verdict_speaks_of_this_model_and_of_the_best_baseline_also_when_that_wins():
    runs = {"probe": right(150, 151, 152), "probe_untrained": right(99, 100, 101)}
    words = conclusion(scored(ZEROS, tfidf=right(190), **runs))
    assert "beats untrained ones (+25.5 points" in words
    assert (
        "95.0% for the best baseline (TF-IDF)" in words
        and "is beaten by that baseline (-19.5 points" in words
    )
    assert "pretraining helps" not in words and "Best score: TF-IDF." in words
    words = conclusion(scored(ZEROS, majority=right(150), **runs))
    assert "baseline (Majority class)" in words and "is not shown to differ from that" in words
    figures = headline(scored(ZEROS, majority=right(150), **runs))
    assert figures["Majority class accuracy: toy, English"] == 0.75 and len(figures) == 2
    alone = conclusion(scored(ZEROS, probe=right(190), probe_untrained=right(50)))
    assert "untrained ones" not in alone


@pytest.mark.parametrize(
    ("ours", "opening"),
    [
        ([190], "Yes: this classifier beats the best simpler method on task 0, English, with 95"),
        ([152], "Inconclusive: this classifier is not shown to differ from"),
        ([100], "No: this classifier is beaten by the best simpler method on task 0"),
        ([190, 190], "Yes: this model beats the best simpler method on all 2 tests."),
        ([100, 190, 151], "Yes, in part: this model beats the best simpler method on 1 of 3 "
         "tests (task 1, English), and is beaten by it on 1."),
        ([100, 151], "No: this model is beaten by the best simpler method on 1 of 2 tests"),
        ([152, 151], "Inconclusive: "),
    ],
)  # fmt: skip
def test_the_answer_comes_first_in_one_sentence_also_with_one_seed(ours, opening):
    tests = [
        predictions(ZEROS, task=f"task {i}", tfidf=right(150), finetune=right(count))
        for i, count in enumerate(ours)
    ]
    table = score_predictions(pd.concat(tests)).assign(test_in_train=0)
    first, *rest = conclusion(table).splitlines()
    assert first.startswith(opening) and ". " not in first
    assert any("these very weights" in line for line in rest)


def test_one_classifier_with_a_test_in_each_language_is_still_that_classifier():
    one = predictions(ZEROS, tfidf=right(150), finetune=right(190))
    both = pd.concat([one, one.assign(test_language="ar")]).assign(train_language="ar+en")
    words = conclusion(score_predictions(both).assign(test_in_train=0))
    assert words.startswith("Yes: this classifier beats the best simpler method on all 2 tests.")


def test_the_conclusion_says_what_the_task_is_and_what_is_counted():
    tags = np.array(["O O FROM", "O TO O O"] * 20)
    table = score_predictions(
        predictions(np.zeros(40, int), probe=right(0)[:, :40])
        .assign(kind="tagging", label=np.tile(tags, 3), prediction=np.tile(tags, 3))
    )  # fmt: skip
    answer, task, test, _ = conclusion(table.assign(test_in_train=0)).splitlines()
    assert "100.0% of words right" in answer and "100.0% of words right" in test
    assert "each word of a text one label. Its test has 3 labels: “O”, “FROM” and “TO”" in task
    assert "the share of words" in task


@pytest.mark.parametrize("leaked", [2, 100])
def test_the_clean_score_leads_everywhere_and_all_rows_are_a_column(leaked, tmp_path):
    runs = {"probe": right(150, 150), "probe_untrained": right(100, 100), "tfidf": right(120)}
    table, count = scored(ZEROS, np.arange(200) < leaked, **runs), 200 - leaked
    row, clean = table.iloc[2], (150 - leaked) / count
    assert (row.accuracy, row.accuracy_all) == (pytest.approx(clean, abs=1e-6), 0.75)
    assert row.macro_f1 == pytest.approx(
        f1_score(ZEROS[leaked:], right(150)[0, leaked:], average="macro"), abs=1e-6
    )
    assert row.gain == pytest.approx(50 / count, abs=1e-6)
    assert headline(table)["Probe accuracy: toy, English"] == row.accuracy
    assert f"with {clean:.1%} of texts right" in conclusion(table).splitlines()[0]
    assert f"toy, English: {clean:.1%} of texts right" in conclusion(table)
    assert "all rows give 75.0%" in conclusion(table)
    card = write_model_card(tmp_path, languages=["en"], facts={}, downstream=table)
    assert re.search(
        rf"\| {count} \| Probe \| {100 * clean:.1f} .* 75.0 \|", card.read_text("utf-8")
    )
    axes = plot_downstream(table).axes[0]
    assert axes.lines[2].get_xdata()[0] == pytest.approx(100 * clean, abs=1e-3)
    assert f"{count} texts" in axes.get_title()


def test_a_test_that_all_leaks_has_no_score_but_that_on_all_rows():
    table = scored(ZEROS, True, probe=right(150, 150), probe_untrained=right(0, 0))
    assert table[["accuracy", "gain"]].isna().all(axis=None) and table.accuracy_all[2] == 0.75
    assert "no score" in conclusion(table) and "nan" not in conclusion(table)
    assert headline(table) == {"Share of test texts leaked: toy, English": 1}
    assert score_table(table)["accuracy, all rows"][2] == "75.0" and plot_downstream(table)


@pytest.mark.release
def test_a_model_that_is_itself_a_draw_of_untrained_ones_rarely_gets_a_verdict():
    rows, seeds = 3000, 3
    random, truth, claims = np.random.default_rng(0), np.zeros(rows, int), 0
    for _ in range(15):  # tests/test_verdicts.py has the long simulations.
        # Its luck is the same in all its runs, and each untrained model has luck of its own.
        lucks = np.concatenate([np.full(seeds, random.normal()), random.normal(size=seeds)])
        chances = 0.6 + 0.02 * lucks + random.normal(0, 0.005, 2 * seeds)
        wrong = (random.random(rows) > chances[:, None]).astype(int)
        row = summarise(truth, wrong[:seeds], probe_untrained=wrong[seeds:])
        claims += row.gain_low > 0 or row.gain_high < 0
    assert claims <= 1


def test_a_released_table_is_described_and_drawn_but_not_judged():
    table = scored(ZEROS, np.arange(200) < 2, probe=right(150, 150), probe_untrained=right(99, 99))
    table = table.assign(accuracy=table.accuracy_all)
    words = conclusion(table[RELEASED])
    assert "scores include them" in words
    assert words.startswith("Inconclusive: ") and "75.0% of texts right (Probe)" in words
    assert "2 of 200 test texts" in words and "not searched" in words and "beats" not in words
    figures = {"Probe accuracy: toy, English": 0.75, "TF-IDF accuracy: toy, English": 0}
    figures["Share of test texts leaked: toy, English"] = 0.01
    assert headline(table[RELEASED]) == figures
    assert plot_downstream(table[RELEASED]).axes[0].get_title().endswith("with 2 that leak")


@pytest.mark.parametrize("present", [[1, 3], [0, 1, 3]])
def test_the_probe_equals_a_scikit_learn_pipeline(present):
    random = np.random.default_rng(0)
    labels = random.choice(present, size=50)
    features = random.normal(3, 2, size=(50, 6)) + labels[:, None]
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=0.3)).fit(features, labels)
    odds = np.exp(fit_probe(features, labels, 4, 0.3)(features))
    chances = (odds / odds.sum(axis=1, keepdims=True))[:, present]
    np.testing.assert_allclose(chances, oracle.predict_proba(features), atol=1e-6)


def test_tfidf_reads_vowelled_arabic_as_plain():
    features = fit_tfidf(["كتب الولد", "لعب الفريق"])(["كَتَبَ الوَلَدُ", "كتب الولد"]).toarray()
    assert features.any()
    np.testing.assert_array_equal(features[0], features[1])
