"""A router takes its categories at run time."""

import json
import subprocess
import sys
import tracemalloc
import zlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression

import nawah_lib
from nawah_lib import InputError, Router
from nawah_lib.cli import main
from nawah_lib.evaluate import (
    DownstreamSettings,
    Predictor,
    conclusion,
    evaluate_encoder,
    export_model,
    load_predictor,
    load_tasks,
    predict_file,
    read_routes,
    score_predictions,
    similarity,
)
from nawah_lib.evaluate.router import DEFAULTS, FEATURES, Defaults, _folds, fit_weights
from nawah_lib.evaluate.routes import route_name
from nawah_lib.evaluate.shots import FewShots
from nawah_lib.runs import read_csv
from nawah_lib.runs.fingerprint import fingerprint_file
from tests.evaluate.toys import write, write_english, write_task

ANSWERS = ["prediction", "confidence", "rejected", "best_label", "windows"]
TOY = {"0": ["w0 w3", "w6 w9 w0"], "1": ["w1 w4", "w7 w10"], "2": ["w2 w5", "w8 w11 w14"]}
SYNONYMS = [
    ["invoice", "bill", "charge", "فاتورة"],
    ["parcel", "package", "shipment", "طرد"],
    ["password", "login", "account", "حساب"],
]


class Table(Predictor):
    """An encoder in which the words of each group point one way, and all others anywhere."""

    def __init__(self, groups=()):
        self.config, self.stems = {}, {word: own[0] for own in groups for word in own}

    def read(self, texts):
        def vector(word):
            seed = zlib.crc32(self.stems.get(word, word).encode())
            return np.random.default_rng(seed).normal(size=128).astype(np.float32)

        vectors = [sum(map(vector, text.split())) for text in texts]
        return np.array(vectors), np.ones(len(texts), int)


def words(random, count, letters="abcdefghijklmnopqrstuvwxyz"):
    return ["".join(random.choice(list(letters), 6)) for _ in range(count)]


def sentences(random, topic, count, filler):
    return [" ".join([*random.choice(topic, 2), *random.choice(filler, 3)]) for _ in range(count)]


@pytest.fixture
def fixed_defaults(monkeypatch):
    """The shipped values are fitted again with each encoder, and `Table` is none of those."""
    weights, floors = [7, 4.5, 7.5, 4, 10, -1.5, 1, 3], [[4, 0.1, 0.3, 0.1], [3.5, 0, 1, 0]]
    monkeypatch.setattr(Defaults, "load", lambda: Defaults(np.array(weights), np.array(floors)))


@pytest.fixture(scope="module")
def encoder(knowing):
    return load_predictor(knowing)


@pytest.mark.usefixtures("fixed_defaults")
def test_vectors_find_synonyms_and_translations_and_spelling_finds_what_the_encoder_lacks():
    routes = {"0": "my invoice", "1": ["my parcel"], "2": ["my password", "نسيت الكلمه"]}
    queries = {"a bill": "0", "a shipment": "1", "طرد": "1", "فاتورة": "0"}
    queries |= {"invoices": "0", "parcl": "1", "بِالكلمة": "2"}
    answers = Router(routes, Table(SYNONYMS)).predict(queries)
    assert list(answers.best_label) == list(queries.values())


@pytest.mark.usefixtures("fixed_defaults")
def test_a_route_in_another_language_is_not_outvoted_by_the_querys_own():
    routes = {"0": ["is my invoice here", "is my bill here"], "1": ["طرد"]}
    answers = Router(routes, Table(SYNONYMS)).predict(["my parcel", "فاتورة"])
    assert list(answers.prediction) == ["1", "0"]


def test_a_label_is_one_of_its_routes_texts():
    router = Router({"lost_parcel": [], "wrongInvoice": [], "حساب": []}, Table(SYNONYMS))
    found = router.predict(["package", "bill", "login"]).best_label
    assert list(found) == ["lost_parcel", "wrongInvoice", "حساب"]
    names = [route_name(label) for label in ("ATMFee", "top-up_2?", "بطاقة_مفقودة", "7", "A1")]
    assert names == ["atm fee", "top up 2", "بطاقة مفقودة", "", ""]


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_templates_are_the_means_whitened_by_the_scatter_within_routes(form):
    features = np.random.default_rng(0).normal(size=(9, 20)).astype(np.float32)
    routes = np.array([0, 0, 0, 0, 1, 1, 1, 1, 2])
    means = np.array([features[routes == one].mean(axis=0) for one in range(3)])
    residuals = features - means[routes]
    whitened = np.linalg.solve(residuals.T @ residuals + np.eye(20), means.T)
    expected = whitened / np.sqrt(np.diag(means @ whitened))
    np.testing.assert_allclose(similarity._templates(form(features), routes), expected, atol=1e-4)


def test_the_weights_are_those_of_logistic_regression():
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 2, 4))
    right = (features @ [1, 2, 0, -1] + random.gumbel(size=(200, 2))).argmax(axis=1)
    oracle = LogisticRegression(C=4, fit_intercept=False, tol=1e-8)
    oracle.fit(features[:, 1] - features[:, 0], right)
    found = fit_weights([(features[:50], right[:50]), (features[50:], right[50:])], np.zeros(4), 2)
    np.testing.assert_allclose(found, oracle.coef_[0], atol=1e-3)


@pytest.mark.usefixtures("fixed_defaults")
def test_leaving_examples_out_gives_the_weight_to_what_tells_the_routes_apart():
    random = np.random.default_rng(0)
    alike = [[stem + end for end in words(random, 6)] for stem in words(random, 12)]
    unlike = [words(random, 6) for _ in alike]
    by_spelling = Router({str(n): own for n, own in enumerate(alike)}, Table())
    by_meaning = Router({str(n): own for n, own in enumerate(unlike)}, Table(unlike))
    shares = [
        weights["spelling"] / (weights["words"] + weights["text"])
        for weights in (by_meaning.weights, by_spelling.weights)
    ]
    assert by_spelling.held_out == 12 * 5 and 0 < shares[0] < shares[1] / 2


@pytest.mark.usefixtures("fixed_defaults")
def test_confidence_and_rejection_keep_their_promises_on_new_texts():
    random = np.random.default_rng(0)
    shared, filler = words(random, 30), words(random, 40)
    topics = [random.choice(shared, 5, replace=False) for _ in range(15)]  # They overlap.
    routes = {str(n): sentences(random, own, 12, filler) for n, own in enumerate(topics)}
    router = Router(routes, Table())
    answers = router.predict([x for own in topics for x in sentences(random, own, 40, filler)])
    accuracy = np.mean(answers.best_label == np.repeat(list(routes), 40))
    assert 0.5 < accuracy < 0.9 and answers.confidence.mean() == pytest.approx(accuracy, abs=0.07)
    assert 0.01 < answers.rejected.mean() < 0.1
    others = router.predict([" ".join(words(random, 5)) for _ in range(50)])
    assert others.rejected.all() and (others.prediction == "").all() and others.best_label.all()


@pytest.mark.usefixtures("fixed_defaults")
def test_with_too_few_examples_the_shipped_values_are_used():
    # A copy is no second example, so there is nothing to leave out.
    router = Router({"0": ["my bill", "My bill!"], "1": ["my parcel"]}, Table(SYNONYMS))
    assert router.held_out == 0 and not router.thresholds and "few examples" in router.describe()
    assert router.weights == pytest.approx(
        dict(zip(FEATURES, Defaults.load().weights, strict=True))
    )
    assert list(router.predict(["the invoice", "sunny skies"]).prediction) == ["0", ""]


@pytest.mark.parametrize(("routes", "each", "size"), [(4, 6, 1), (100, 6, 50), (2, 3001, 600)])
def test_examples_are_left_out_once_and_a_routes_first_text_never(routes, each, size):
    folds = np.array(list(_folds(np.repeat(np.arange(routes), each))))
    assert set(folds.sum(axis=1)) == {size} and folds.sum(axis=0).max() == 1
    assert not folds[:, ::each].any() and min(500, routes * (each - 1)) <= folds.sum() <= 600


def test_the_shipped_values_were_fitted_with_the_shipped_encoder():
    weights = fingerprint_file(nawah_lib.pretrained() / "model.safetensors")
    assert json.loads(DEFAULTS.read_bytes())["encoder"] == weights, "run benchmarks.router_defaults"


def test_a_long_text_is_routed_without_a_list_of_its_words_and_a_blank_one_not_at_all(encoder):
    router, text = Router(TOY, encoder), "w1 w4 w7 " * 20_000
    tracemalloc.start()
    answers = router.predict([text, "\u200f", np.nan])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answers.best_label[0] and not answers.best_label[1:].any() and peak < 12 * len(text)


def test_every_text_gets_an_answer_of_its_own(encoder, monkeypatch):
    monkeypatch.setattr("nawah_lib.evaluate.router._BATCH", 2)
    router, long = Router(TOY, encoder), " ".join(f"w{3 * n + 1}" for n in [*range(20)] * 3)
    texts = ["w0 ك3", "", long, " \n", "?!", "ك2 ك5", "\u200f"]
    answers = router.predict(texts)
    assert list(answers.best_label[[0, 1, 2, 3, 5]]) == ["0", "", "1", "", "2"]
    assert answers.windows[2] > 1 and list(answers.windows[:2]) == [1, 0]
    assert answers.rejected[[1, 3]].all() and answers.confidence.between(0, 1).all()
    singly = pd.concat(map(router.predict, texts), ignore_index=True)
    pd.testing.assert_frame_equal(singly, answers, atol=1e-5)
    assert list(router.predict([])) == ANSWERS
    each = router.predict(texts, probabilities=True).filter(like="probability_").dropna()
    np.testing.assert_allclose(each.sum(axis=1), np.ones(4))
    assert list(each.idxmax(axis=1)) == list("probability_" + answers.best_label[each.index])
    with pytest.raises(InputError, match="single texts, and 7 is not"):
        router.predict([7])


def test_routes_with_more_examples_and_words_than_the_limits_still_use_them_all(monkeypatch):
    monkeypatch.setattr(similarity, "_MOST_WORDS", 4)
    monkeypatch.setattr(similarity, "_MOST_SCATTERED", 4)
    random = np.random.default_rng(0)
    routes = {str(n): words(random, 15) for n in range(3)}
    queries = [" ".join(own[-6:]) for own in routes.values()]
    assert list(Router(routes, Table()).predict(queries).best_label) == list(routes)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (["ab", "cd"], "two or more"),
        ({"billing": ["a bill"]}, "two or more"),
        ({"ab": ["x"], "7": [" "]}, "Route '7' has no text"),
        ({"ab": ["x"], "cd": [None]}, "Route 'cd'.*must be text"),
        ({"ab": ["x"], 7: ["y"]}, "Route 7.*must be text"),
        ({"ab": ["x"], "": ["y"]}, "Route ''"),
        ({f"route {n}": [] for n in range(1001)}, "1,000 routes"),
    ],
)
def test_bad_routes_are_refused_before_a_model_is_loaded(routes, message):
    with pytest.raises(InputError, match=message):
        Router(routes, "no such model")


def test_a_classifier_is_refused(encoder):
    classifier = replace(encoder, config={"architectures": ["BertForSequenceClassification"]})
    with pytest.raises(InputError, match="is a classifier"):
        Router(TOY, classifier)


def test_adding_a_category_is_adding_a_row(tmp_path):
    rows = [
        ("billing", "a bill"),
        ("a|b", "x y"),
        ("", ""),
        (" billing", "فاتورة"),
        ("lost_card", ""),
    ]
    assert read_routes(write(tmp_path / "routes.csv", rows, ["Label", "text"])) == {
        "billing": ["billing", "a bill", "فاتورة"],
        "a|b": ["x y"],
        "lost_card": ["lost card"],
    }


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("route,example\nab,x\ncd,y", "no field 'text'.*Give it the columns label and text.$"),
        ("route,text\nab,x\ncd,y", "no field 'label'.*Give it the columns label and text.$"),
        ("label,text\nab,x\n,y", "line 3: this text has no label"),
        ("label,text\nab,x\nab,y", "two or more"),
        ("label,text\nab,x\nAB,y", "may be one or two"),
        ("label,text\nab,x\nNone,y", "may be a label or an empty cell"),
    ],
)
def test_a_bad_file_of_routes_gets_one_message(tmp_path, capsys, table, message):
    (routes := tmp_path / "routes.csv").write_text(table)
    command = ["predict", "pretrained", str(routes), "-o", str(tmp_path / "out.csv")]
    assert main([*command, "--routes", str(routes)]) == 1
    error = capsys.readouterr().err.strip()
    assert pd.Series([error]).str.contains(f"^nawah: error: {routes}.*{message}").item()


def test_an_export_routes_a_file_without_torch(knowing, encoder, tmp_path, capsys):
    export_model(knowing, tmp_path / "onnx", texts=TOY["0"])
    given = TOY | {"None": ["hello there"]}
    rows = [(label, text) for label, own in given.items() for text in own]
    routes = write(tmp_path / "routes.csv", rows, ["label", "text"])
    texts = ["ك0 ك3 ك6", "", "w13 w16", "w2 w8"]
    queries = write(tmp_path / "new.csv", enumerate(texts), ["id", "question"])
    command = ["predict", str(tmp_path / "onnx"), str(queries), "--routes", str(routes)]
    command += ["--text-key", "question", "--gaps", "empty", "-o"]
    code = "import sys; sys.modules['torch'] = None; from nawah_lib.cli import main; exit(main())"
    subprocess.run([sys.executable, "-c", code, *command, tmp_path / "out.csv"], check=True)
    written = pd.read_csv(tmp_path / "out.csv", dtype={"best_label": str}, keep_default_na=False)
    assert list(written) == ["id", "question", *ANSWERS]
    assert list(written.best_label) == ["0", "", "1", "2"]
    expected = Router(given, encoder).predict(texts).confidence
    np.testing.assert_allclose(written.confidence, expected, atol=1e-3)

    before = routes.read_bytes()
    assert main([*command, str(routes)]) == 1 and routes.read_bytes() == before
    assert str(routes) in capsys.readouterr().err


def test_shots_draws_so_many_training_examples_of_each_label_in_each_language(tmp_path, encoder):
    files = [*write_english(tmp_path), write_task(tmp_path, "ar", "train", 64)]
    (task,) = load_tasks(list(map(str, files)), joint=True)
    plan = FewShots(task, encoder, 3, range(2))
    first, again, second = (plan.routes("ar+en", seed) for seed in (0, 0, 1))
    assert first == again != second and [own[0] for own in first.values()] == [
        "cmd",
        "health",
        "sport",
    ]
    train = {(task.written(i), task.rows[i].text) for i in task.training("ar+en").train}
    for label, (_, *texts) in first.items():
        assert {(label, text) for text in texts} <= train
        assert sorted(text[0] for text in texts) == [*"www", *"ككك"]


@pytest.mark.usefixtures("no_png")
def test_shots_scores_the_router_beside_tfidf(knowing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [*write_english(tmp_path), write_task(tmp_path, "ar", "test", 40)]
    assert main(["evaluate", str(knowing), "--tasks", *map(str, files), "--shots", "2"]) == 0
    (folder,) = tmp_path.glob("outputs/evaluate/*/toy-2-shots")
    table = read_csv(folder / "downstream.csv")
    assert set(table.seeds) == {3} and set(table.train_examples) == {6}
    arabic = table[table.test_language == "ar"].set_index("method")
    assert list(arabic.index) == ["tfidf", "tfidf_mean", "router"]
    assert arabic.accuracy["router"] > 0.9 and arabic.over_baseline_low["router"] > 0
    assert conclusion(table).startswith("Yes") and "its name and 2 of" in conclusion(table)
    assert set(read_csv(folder / "classes.csv").method) == {"router"}
    assert conclusion(score_predictions(read_csv(folder / "predictions.csv"))).startswith("Yes")


@pytest.mark.usefixtures("no_png")
def test_with_no_model_named_and_no_shots_the_shipped_encoder_routes_by_names(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pretrained").mkdir()  # This is not what is meant.
    # Training would teach the opposite of what the names say.
    rows = [
        (f"{word} {n}", "train", label)
        for n in range(3)
        for word, label in [("taxi", "pizza"), ("pizza", "taxi")]
    ]
    rows += [("I want a pizza", "test", "pizza"), ("call me a taxi", "test", "taxi")]
    write(tmp_path / "my.csv", rows, ["text", "split", "label"])
    assert main(["evaluate", "--tasks", "my.csv", "--shots", "0"]) == 0
    folder = tmp_path / "outputs/evaluate/pretrained/my-0-shots"
    table = read_csv(folder / "downstream.csv")
    assert (
        set(table.accuracy) == {1} and set(table.seeds) == {1} and set(table.train_examples) == {0}
    )
    assert json.loads((folder / "downstream.json").read_bytes())["model"] == "pretrained"


def test_shots_refuses_what_it_would_ignore_or_cannot_score(knowing, tmp_path):
    with pytest.raises(InputError, match="Leave out shots or epochs"):
        DownstreamSettings(shots=5, epochs=2)
    settings = DownstreamSettings(shots=0)
    with pytest.raises(InputError, match="nothing to save"):
        evaluate_encoder(knowing, write_english(tmp_path), settings, save_to=tmp_path / "saved")
    numbered = write(tmp_path / "numbered.csv", [(f"w{n}", n % 2) for n in range(20)])
    with pytest.raises(InputError, match=r"numbered.csv: Route '0' has no text"):
        evaluate_encoder(knowing, numbered, settings)
    rows = [(f"w{n}", "w1", n % 2) for n in range(20)]
    pairs = write(tmp_path / "pairs.csv", rows, ["text", "text_pair", "label"])
    with pytest.raises(InputError, match=r"pairs.csv: shots needs one label for each single text"):
        evaluate_encoder(knowing, pairs, settings)


@pytest.mark.parametrize(
    "slow",
    ["import_module", "read_tasks", "SavedModel", "unlabelled_rows"]
    + ["route_texts", "finish_publishing"],
)
def test_stop_shows_one_line_in_each_slow_step_of_the_notebook(slow, tmp_path, monkeypatch):
    module, step = {
        "import_module": ("runs", lambda: nawah_lib.Router),
        "read_tasks": ("evaluate.scoring", lambda: evaluate_encoder("model", "my.csv")),
        "SavedModel": ("evaluate.export", lambda: export_model("model", tmp_path)),
        "unlabelled_rows": ("evaluate.serve", lambda: predict_file("model", "a.csv", "b.csv")),
        "route_texts": ("evaluate.router", lambda: Router({"a": []})),
        "finish_publishing": ("evaluate.predictor", lambda: nawah_lib.evaluate.load_predictor("m")),
    }[slow]
    monkeypatch.setattr(f"nawah_lib.{module}.{slow}", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt) as stop:
        step()
    assert len(stop.value._render_traceback_()) == 1
