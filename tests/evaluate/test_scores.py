import numpy as np
import pytest
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nawah_lib.evaluate.classifiers import fit_probe, fit_tfidf
from nawah_lib.evaluate.scores import summarise


def noisy(truth, share, random):
    return np.where(random.random(len(truth)) < share, random.integers(7, size=len(truth)), truth)


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    truth = random.choice([0, 1, 2, 4], size=60, p=[0.6, 0.2, 0.1, 0.1])
    runs = np.stack([noisy(truth, 0.3, random) for _ in range(3)])
    summary = summarise(truth, runs, seed)
    f1 = np.mean([f1_score(truth, run, average="macro") for run in runs])
    assert summary["accuracy"] == pytest.approx(np.mean([accuracy_score(truth, r) for r in runs]))
    assert summary["macro_f1"] == pytest.approx(f1)


def test_one_runs_interval_is_the_binomial_one():
    summary = summarise(np.zeros(200, int), (np.arange(200) >= 140)[None].astype(int), seed=0)
    expected = binom.ppf([0.025, 0.975], 200, 0.7) / 200
    assert [summary["accuracy_low"], summary["accuracy_high"]] == pytest.approx(expected, abs=0.006)


def test_seeds_that_disagree_widen_the_interval():
    runs = np.stack([np.arange(200) >= right for right in (40, 100, 160)]).astype(int)
    summary = summarise(np.zeros(200, int), runs, seed=0)
    assert summary["accuracy_low"] < 0.3 < 0.7 < summary["accuracy_high"]


def test_the_gain_is_paired():
    better, worse = ((np.arange(200) >= right)[None].astype(int) for right in (108, 100))
    summary = summarise(np.zeros(200, int), better, 0, untrained=worse)
    assert summary["gain"] == pytest.approx(0.04)
    assert summary["accuracy_low"] < 0.5  # Apart, the two intervals would show nothing.
    assert 0 < summary["gain_low"] < 0.04 < summary["gain_high"] < 0.08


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
