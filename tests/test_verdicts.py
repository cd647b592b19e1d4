"""The intervals against scikit-learn and scipy, and in simulations where the truth is known."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtri
from sklearn.metrics import accuracy_score, f1_score

from nawah_lib.stages.tables.results import boundary_f1
from nawah_lib.verdicts import (
    SEEDS,
    Estimate,
    accuracy,
    against_untrained,
    by_model,
    difference,
    interval,
    macro_f1,
    mean_loss,
    needed_to_settle,
    untrained_runs,
)

TRIALS = 400
DEVIATION = 0.02  # Of accuracy or of loss, between seeds
SIZES = [(200, 1), (200, 2), (200, 5), (1000, 3), (1000, 4), (3000, 1), (3000, 2), (3000, 5)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def answers(rng, skills, hardness):
    """Return (runs, rows) of right and wrong; a run is right on `skill` of all possible rows.

    `hardness` is standard normal for each row, and decides half of the variance.
    """
    luck = rng.standard_normal((len(skills), len(hardness)), dtype=np.float32)
    return hardness + luck < np.sqrt(2) * ndtri(skills)[:, None]


def scored(right, **options):
    return accuracy(np.ones(right.shape[-1], bool), right, **options)


def arms(rng, rows, seeds, means, deviation=DEVIATION):
    hardness = rng.standard_normal(rows)
    return [scored(answers(rng, rng.normal(mean, deviation, seeds), hardness)) for mean in means]


def losses(rng, chunks, seeds, means):
    """Return arms on the same skewed chunks of unequal weight; the true loss is `mean + 1`."""
    tokens, hardness = rng.integers(1, 40, chunks), rng.exponential(size=chunks)
    noise = rng.standard_normal((len(means), seeds, chunks), dtype=np.float32) / np.sqrt(tokens)
    runs = rng.normal(means, DEVIATION, (seeds, len(means))).T[..., None]
    return [mean_loss(arm, tokens) for arm in runs + hardness + noise]


def rate(trial, trials=TRIALS):
    return np.mean([trial() for _ in range(trials)], axis=0)


def claims(estimate):
    return estimate.general and estimate.sign != 0


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.parametrize("seed", range(3))
def test_scores_and_their_jackknife_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice(list("abcdefgh"), size=24, p=[0.5, 0.2, *[0.05] * 6])
    runs = np.where(rng.random((2, 24)) < 0.4, rng.choice(list("abcdxyz"), (2, 24)), truth)
    oracles = {accuracy: accuracy_score, macro_f1: lambda *pair: f1_score(*pair, average="macro")}
    for ours, oracle in oracles.items():
        scores = ours(truth, runs)
        assert scores.values == pytest.approx([oracle(truth, run) for run in runs])
        others = ~np.eye(24, dtype=bool)
        expected = [np.mean([oracle(truth[kept], run[kept]) for run in runs]) for kept in others]
        assert scores.left_out == pytest.approx(expected)


def test_loss_is_weighted_by_tokens_and_skips_chunks_without_any():
    assert mean_loss([[1, 4, np.nan], [2, 2, np.nan]], [3, 1, 0]).values.tolist() == [1.75, 2]


@pytest.mark.parametrize("right", [0, 3, 140, 200])
def test_one_runs_accuracy_has_wilsons_interval(right):
    ours = interval(scored(np.arange(200) < right))
    expected = stats.binomtest(right, 200).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(tuple(expected), abs=0.001)


def test_rows_alone_or_seeds_alone_give_scipys_paired_t_interval(rng):
    first, second = rng.normal(size=(2, 6))
    expected = pytest.approx(tuple(stats.ttest_rel(first, second).confidence_interval()))
    rows = difference(mean_loss(first, np.ones(6)), mean_loss(second, np.ones(6)))
    assert (rows.low, rows.high) == expected
    runs = [mean_loss(np.tile(one[:, None], 9), np.ones(9)) for one in (first, second)]
    seeds = difference(*runs, paired=True)
    assert (seeds.low, seeds.high) == expected
    assert (rows.general, seeds.general) == (False, True)


def test_identical_runs_few_rows_and_a_lone_row_show_no_difference(rng):
    [arm] = losses(rng, 50, 3, [7.22])
    assert difference(arm, arm, paired=True) == Estimate(0, 0, 0, True)
    assert difference(scored(np.arange(200) < 104), scored(np.arange(200) < 100)).sign == 0
    assert difference(scored(np.arange(200) < 108), scored(np.arange(200) < 100)).sign == 1
    assert difference(mean_loss([1], [9]), mean_loss([5], [9])).sign == 0
    assert interval(accuracy([1], [1])) == Estimate(1, 0, 1, False)


def test_a_difference_in_accuracy_stays_within_a_hundred_points():
    gap = difference(scored(np.arange(9) < [[0], [9]]), scored(np.arange(9) < [[4], [5]]))
    assert (gap.low, gap.high) == (-1, 1)


def test_one_run_of_anything_random_claims_nothing_of_the_method(rng):
    [one], [three] = arms(rng, 200, 1, [0.9]), arms(rng, 200, 3, [0.5])
    majority = scored(np.arange(200) < 20, random=False)
    assert difference(one, three).sign == 1
    assert not difference(one, three).general
    assert not against_untrained(three, one).general
    assert not difference(by_model([three]), majority).general
    assert difference(three, majority).general
    assert against_untrained(one, three).general


def test_scores_on_other_rows_or_seeds_are_refused(rng):
    [short], [long], [more] = (arms(rng, *size, [0.5]) for size in ((9, 2), (10, 2), (9, 3)))
    with pytest.raises(ValueError, match="9 rows and on 10"):
        difference(short, long)
    with pytest.raises(ValueError, match="2 runs and 3"):
        difference(short, more, paired=True)
    with pytest.raises(ValueError, match="shape"):
        accuracy([1, 2, 3], [[1, 2]])


def test_an_estimate_is_written_with_its_interval():
    estimate = Estimate(0.012, -0.003, 0.027, True)
    assert f"{estimate.percent():+.1f}" == "+1.2 (-0.3 to +2.7)"
    assert estimate.columns("gain") == {"gain": 0.012, "gain_low": -0.003, "gain_high": 0.027}


@pytest.mark.parametrize(("rows", "seeds"), SIZES)
def test_no_effect_is_seldom_claimed(rng, rows, seeds):
    def trial():
        first, second = arms(rng, rows, seeds, [0.7, 0.7])
        baseline = scored(rng.random(rows) < 0.7, random=False)
        return [
            claims(difference(first, second)),
            claims(difference(first, second, paired=True)),
            claims(against_untrained(first, second)),
            claims(difference(first, baseline)),
            claims(difference(*losses(rng, rows, seeds, [6, 6]), paired=True)),
        ]

    assert rate(trial, TRIALS if seeds > 1 else 50).max() <= 0.07


@pytest.mark.parametrize("rows", [200, 3000])
def test_two_equally_good_models_are_seldom_told_apart(rng, rows):
    def trial():
        tokens = rng.integers(1, 40, rows)
        before, after = rng.exponential(size=(2, rows))
        return [
            difference(*arms(rng, rows, 1, [0.7, 0.7], deviation=0)).sign != 0,
            difference(*arms(rng, rows, 1, [0.99, 0.99], deviation=0)).sign != 0,
            difference(mean_loss(after, tokens), mean_loss(before, tokens)).sign != 0,
        ]

    assert rate(trial, 1000).max() <= 0.07


def fine_tunes(rng, hardness, seeds, weights, tuning, mean=0.7):
    """Return a model's runs; its weights and each fine-tuning move accuracy by these deviations."""
    own = (hardness + rng.standard_normal(len(hardness))) / np.sqrt(2)
    return answers(rng, rng.normal(rng.normal(mean, weights), tuning, seeds), own)


def gains(rng, rows, seeds, share, gain=0.0, trials=TRIALS):
    """Yield a model's gains over untrained ones; the weights have `share` of the seeds' variance.

    Without a `gain`, the model is one more untrained one, with its own luck.
    """
    weights, tuning = DEVIATION * np.sqrt([share, 1 - share])
    count, noise = untrained_runs(seeds), rng.standard_normal(2**18, dtype=np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(noise, rows)  # Quicker than new draws
    for _ in range(trials):
        owners = np.r_[np.zeros(seeds, int), 1 : count + 1]
        skills = rng.normal(0.7, weights, count + 1)
        skills[0] = 0.7 + gain if gain else skills[0]
        # A row's hardness, the weights and the fine-tuning each have a part in every answer.
        hardness, *own = rng.integers(len(windows), size=count + 2)
        luck = windows[rng.integers(len(windows), size=len(owners))]
        luck += windows[hardness] + windows[np.take(own, owners)]
        right = luck < np.float32(np.sqrt(3) * ndtri(rng.normal(skills[owners], tuning)))[:, None]
        yield against_untrained(scored(right[:seeds]), scored(right[seeds:]))


@pytest.mark.parametrize(("rows", "seeds"), [(200, 2), (200, 5), (1000, 3), (3000, 4), (3000, 5)])
@pytest.mark.parametrize("share", [0, 0.5, 0.75, 1])
def test_a_model_that_was_never_pretrained_seldom_beats_untrained_ones(rng, rows, seeds, share):
    assert np.mean([claims(gain) for gain in gains(rng, rows, seeds, share)]) <= 0.07


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_model_that_is_six_points_better_beats_untrained_ones(rng, share):
    found = list(gains(rng, 3000, 5, share, gain=0.06))
    assert np.mean([gain.sign == 1 for gain in found]) >= 0.8
    assert np.mean([covers(gain, 0.06) for gain in found]) >= 0.9


def test_a_steady_model_must_leave_the_prediction_interval_of_untrained_ones(rng):
    others = rng.normal(size=6)
    runs = [mean_loss(np.tile(one[:, None], 9), np.ones(9)) for one in (np.full(3, 2.0), others)]
    gain = against_untrained(*runs)
    low, high = stats.t.interval(0.95, 5, others.mean(), others.std(ddof=1) * np.sqrt(7 / 6))
    assert (gain.low, gain.high) == pytest.approx((2 - high, 2 - low))


@pytest.mark.parametrize(("rows", "seeds"), [(200, 5), (200, 1), (1000, 3), (3000, 2)])
def test_many_fine_tunes_do_not_hide_the_luck_of_pretraining(rng, rows, seeds):
    def arm(hardness):
        runs = [fine_tunes(rng, hardness, 3, DEVIATION, 0.005) for _ in range(seeds)]
        return by_model([scored(one) for one in runs])

    def trial():
        hardness = rng.standard_normal(rows)
        return claims(difference(arm(hardness), arm(hardness), paired=True))

    assert rate(trial, 250) <= 0.07


def test_a_verdict_on_many_arms_allows_for_their_number(rng):
    def trial():
        base, *others = losses(rng, 200, 5, [6] * 11)
        return [
            any(claims(difference(arm, base, paired=True, comparisons=count)) for arm in others)
            for count in (1, 10)
        ]

    each_alone, together = rate(trial, 200)
    assert together <= 0.07 < each_alone


@pytest.mark.parametrize(("rows", "seeds"), SIZES)
def test_intervals_cover_the_truth(rng, rows, seeds):
    deviation = DEVIATION * (seeds > 1)  # One run's interval is about that model.

    def trial():
        first, second = arms(rng, rows, seeds, [0.76, 0.7], deviation)
        [nearly_perfect] = arms(rng, rows, seeds, [0.99], deviation / 10)
        worse, better = losses(rng, rows, seeds, [6.1, 6])
        return [
            covers(interval(first), 0.76),
            covers(interval(nearly_perfect), 0.99),
            covers(difference(first, second), 0.06),
            covers(against_untrained(first, second), 0.06),
            seeds == 1 or covers(interval(better), 7),
            seeds == 1 or covers(difference(worse, better, paired=True), 0.1),
        ]

    assert rate(trial, 200).min() >= 0.9


@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize(
    ("labels", "rows", "seeds"), [(77, 385, 1), (77, 385, 3), (7, 203, 1), (77, 3080, 1)]
)
def test_macro_f1s_interval_covers_the_truth(rng, labels, rows, stratified, seeds):
    def predict(truth, skill):
        guesses = rng.integers(labels, size=(seeds, rows))
        return np.where(rng.random((seeds, rows)) < skill, truth, guesses)

    def trial():
        truth = np.arange(rows) % labels if stratified else rng.integers(labels, size=rows)
        good, poor = (macro_f1(truth, predict(truth, skill)) for skill in (0.8, 0.4))
        # All labels are alike, so in the whole population each F1 equals the accuracy.
        return [
            covers(interval(good), 0.8 + 0.2 / labels),
            covers(interval(poor), 0.4 + 0.6 / labels),
            covers(difference(good, poor), 0.4 - 0.4 / labels),
        ]

    assert rate(trial, 200).min() >= 0.9


@pytest.mark.parametrize("words", [200, 3000])
def test_a_difference_in_boundary_f1_covers_the_truth(rng, words):
    def f1(gold, recall):
        right = rng.binomial(gold, recall)
        return boundary_f1(np.array([right, right + rng.poisson(0.5, words), gold]))

    def trial():
        gold = rng.poisson(1, words)
        plain, same, better = (f1(gold, recall) for recall in (0.3, 0.3, 0.5))
        gain = 1 / 2 - 0.6 / 1.8  # F1 is 2 * recall / (recall + 0.5 + 1).
        return [difference(same, plain).sign != 0, covers(difference(better, plain), gain)]

    false_claims, coverage = rate(trial)
    assert false_claims <= 0.07 and coverage >= 0.9


def test_the_default_seeds_claim_no_effect_under_one_time_in_twenty(rng):
    def trial():
        pairs = arms(rng, 1000, SEEDS, [0.7, 0.7]), losses(rng, 200, SEEDS, [6, 6])
        return [claims(difference(*pair, paired=True)) for pair in pairs]

    assert rate(trial, 2000).max() <= 0.05


@pytest.mark.parametrize("gain", [0.3, 0.6, 1.0])
def test_the_seeds_that_would_settle_a_difference_are_those_of_a_power_analysis(gain):
    gaps = gain + np.array([-1.0, 0, 1])  # A deviation of 1, and rows that add nothing
    runs = [mean_loss(np.tile(one[:, None], 9), np.ones(9)) for one in (gaps, 0 * gaps)]
    seeds, times = needed_to_settle(*runs)
    power = stats.nct.sf(stats.t.ppf(0.975, seeds - 1), seeds - 1, gain * np.sqrt(seeds))
    assert times == 1 and 0.79 < power < 0.85


def test_a_difference_that_the_rows_hide_takes_more_rows_and_none_is_never_settled():
    def runs(copies):
        rows = np.tile([-1.0, 1.0], 8 * copies)
        return [mean_loss([one] * 3, np.ones(len(rows))) for one in (rows + 0.2, 0 * rows)]

    _, times = needed_to_settle(*runs(1))
    signs = [difference(*runs(copies), paired=True).sign for copies in (times // 4, times)]
    assert signs == [0, 1]
    assert needed_to_settle(runs(1)[1], runs(1)[1]) == (np.inf, np.inf)


def test_a_true_gain_of_six_points_is_found(rng):
    def trial():
        better, worse = arms(rng, 3000, 5, [0.76, 0.7])
        return [difference(better, worse, paired=paired).sign == 1 for paired in (False, True)]

    assert rate(trial).min() >= 0.8
