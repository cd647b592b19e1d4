from random import Random

import numpy as np
import pytest
import torch
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC
from transformers import AutoConfig, AutoModel

from nawah_lib.evaluate import DownstreamSettings, evaluate_encoder, finetune, spelling
from nawah_lib.evaluate.encoder import Backbone, word_embeddings
from nawah_lib.evaluate.finetune import LinearClassifier, fine_tune, plan_batches
from nawah_lib.evaluate.linear import Linear, fit_sparse, fit_tfidf
from nawah_lib.evaluate.long_texts import TaskWindows
from nawah_lib.evaluate.methods import Methods
from nawah_lib.evaluate.spelling import SpelledTable, augment, augment_tagged
from nawah_lib.evaluate.windows import Window
from nawah_lib.runs.errors import InputError
from tests.evaluate.toys import CPU, save_encoder, windows, write

ON_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LABELS = np.arange(60) % 3
# Word n belongs to label n % 3.
TEXTS = [" ".join(f"w{(i + 3 * j) % 60}" for j in range(6)) for i in range(60)]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_encoder(folder, knowing=True)
    return Backbone(str(folder), 16, CPU)


def tuned(backbone, frozen=False, seed=0, **options):
    head = Linear(np.random.default_rng(0).normal(size=(3, 16)), np.zeros(3))
    model = LinearClassifier(backbone.build(trained=False, seed=0), head)
    word_embeddings(model.body).requires_grad_(not frozen)
    settings = DownstreamSettings(**{"batch_size": 20, "epochs": 2, "noise": 1} | options)
    usual = {"texts": TEXTS, "learning_rate": 1e-3, "seed": seed}
    fine_tune(model, backbone, backbone.windows(TEXTS), LABELS, settings, **usual)
    return model


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


def test_tfidf_equals_scikit_learns_own_vectorisers():
    texts = ["كَتَبَ الولدُ  الدرس", "The card, the CARD!", "my\tcafé card\nis late", "x", " "]
    common = {"sublinear_tf": True, "strip_accents": "unicode"}
    oracles = [
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **common),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **common),
    ]
    new = ["the late cards card", "الدرس", "", "zzz"]
    expected = hstack([oracle.fit(texts).transform(new) for oracle in oracles]).toarray()
    np.testing.assert_allclose(fit_tfidf(texts)(new).toarray(), expected)
    assert not fit_tfidf(texts)([""]).nnz


def test_several_labels_are_each_an_svm_even_if_constant():
    features, marks = fit_tfidf(TEXTS)(TEXTS), np.eye(3, dtype=np.int8)[LABELS]
    oracle = OneVsRestClassifier(LinearSVC(C=0.5)).fit(features, marks)
    constant = np.tile(np.int8([0, 1]), (len(TEXTS), 1))
    logits = fit_sparse(features, np.hstack([marks, constant]), 5, 0.5)(features)
    np.testing.assert_allclose(logits[:, :3], oracle.decision_function(features), atol=0.05)
    np.testing.assert_array_equal(logits[:, 3:] > 0, constant)


@pytest.mark.parametrize("count", [1, 17, 300])
def test_a_pass_has_every_text_once_and_little_padding(count):
    lengths = np.random.default_rng(0).integers(5, 100, size=count)
    steps = plan_batches(lengths, 16, seed=0)
    assert sorted(np.concatenate(steps)) == list(range(count))
    assert max(map(len, steps)) <= 16
    if count == 300:
        assert sum(len(step) * lengths[step].max() for step in steps) < 1.2 * lengths.sum()


def test_noise_keeps_to_a_texts_label_and_never_empties_it():
    alphabets = ["abc", "دهو"]
    texts = [" ".join([alphabets[i % 2]] * (1 + i % 7)) for i in range(400)] + ["a", "د"]
    labels = np.arange(len(texts)) % 2
    noised = augment(texts, labels, 2.0, Random(0))
    assert all(
        text.strip() and set(text) <= set(alphabets[label] + " ")
        for text, label in zip(noised, labels, strict=True)
    )
    assert np.mean(np.array(noised) != texts) > 0.8
    assert augment(texts, labels, 0.0, Random(0)) == texts
    # Without labels, nothing is spliced.
    apart = augment(texts, None, 1.0, Random(0))
    assert all(set(new) <= set(old) for new, old in zip(apart, texts, strict=True))


def test_a_taggers_noise_swaps_entities_within_a_type_and_script_and_keeps_every_tag_right():
    labels = ["O", "B-LOC", "I-LOC", "B-PER"]
    known = {"to": 0, "cairo": 1, "new": 1, "york": 2, "sami": 3, "إلى": 0, "جدة": 1}
    texts = ["sami to cairo", "to new york", "إلى جدة"] * 100
    tags = np.array([known[word] for text in texts for word in text.split()])
    noised, moved = augment_tagged(texts, tags, labels, 1.0, Random(0))
    words = [word for text in noised for word in text.split(" ")]
    assert all(known.get(w, tag) == tag and w for w, tag in zip(words, moved, strict=True))
    assert 0.05 < np.mean([word not in known for word in words]) < 0.2
    assert {"sami to new york", "to cairo"} <= set(noised)
    assert [text.isascii() for text in noised] == [text.isascii() for text in texts]
    # Other tags, such as parts of speech, get typos alone.
    assert list(augment_tagged(texts, tags, (), 1.0, Random(0))[1]) == list(tags)


def test_a_word_is_the_mean_of_its_tokens_and_of_no_mark_or_padding():
    # The normaliser dropped the second word, so it is read at the next one's first token.
    window = Window([0] * 7, np.array([1, 3, 3]), stop=6)
    assert window.read(np.arange(9.0)[:, None]).ravel().tolist() == [1.5, 3, 4]


def test_the_default_rate_falls_with_width_and_depth_and_is_lower_for_pairs():
    shapes = [(128, 8), (128, 8, True), (384, 3), (384, 12), (768, 12), (768, 12, True)]
    rates = [finetune.default_learning_rate(*shape) for shape in shapes]
    assert rates == [8e-4, 3e-4, 4e-4, 1e-4, 3e-5, 3e-5]


def test_what_a_token_learns_reaches_those_spelt_like_it(backbone):
    taught, alike, other = backbone.tokenizer.convert_tokens_to_ids(["w12", "w13", "ك45"])
    table = torch.nn.Parameter(torch.zeros(len(backbone.tokenizer), 2))
    words = SpelledTable(table, backbone.tokenizer, np.array([taught]), rate=1.0)
    words.write(np.array([taught]))
    (table[taught] @ torch.tensor([1.0, -2.0])).backward()
    words.step()
    words.write()
    # Each piece moves by the rate. w12 has itself, "w1", "12" and "w12", each weighing 1/2; w13
    # has "w1" alone.
    expected = torch.tensor([[-2.0, 2.0], [-1.0, 1.0], [0.0, 0.0]])
    torch.testing.assert_close(table.detach()[[taught, alike, other]], expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_the_pieces_learn_as_by_torchs_adagrad(backbone, device):
    size, random = len(backbone.tokenizer), np.random.default_rng(0)
    table = torch.nn.Parameter(torch.zeros(size, 4, device=device))
    words = SpelledTable(table, backbone.tokenizer, np.arange(size), rate=0.1)
    spelling = torch.from_numpy(words._spelling.toarray())
    oracle = torch.optim.Adagrad([pieces := torch.zeros(words.pieces.shape).requires_grad_()], 0.1)
    for _ in range(5):
        words.write(tokens := random.choice(size, 9, replace=False))
        wanted = torch.from_numpy(random.normal(size=(9, 4))).float()
        for optimizer, rows in ((words, table), (oracle, spelling @ pieces)):
            optimizer.zero_grad()
            (rows[tokens].cpu() - wanted).square().sum().backward()
            optimizer.step()
    words.write()
    torch.testing.assert_close(table.cpu(), spelling @ pieces, atol=1e-4, rtol=0)


def test_a_fine_tune_learns_repeats_itself_and_heeds_each_option(backbone):
    model = tuned(backbone, epochs=15)
    assert (backbone.apply(model, windows(backbone, TEXTS)).argmax(axis=1) == LABELS).mean() > 0.9
    first = weights(tuned(backbone))
    assert torch.equal(first, weights(tuned(backbone)))
    for change in ({"seed": 1}, {"noise": 0.0}, {"epochs": 1}, {"batch_size": 30}):
        assert not torch.equal(first, weights(tuned(backbone, **change))), change
    untouched = word_embeddings(backbone.build(trained=False, seed=0).model)
    assert torch.equal(word_embeddings(tuned(backbone, frozen=True).body), untouched)


def test_tfidf_is_distilled_on_a_task_with_enough_rows(backbone, monkeypatch):
    # Each text is replaced by one with the next label, so TF-IDF's half of the target goes there.
    targets = finetune.distillation_targets(TEXTS, LABELS, 4)(TEXTS[1:] + TEXTS[:1])
    expected = (np.eye(4)[LABELS] + np.eye(4)[(LABELS + 1) % 3]) / 2
    np.testing.assert_allclose(targets, expected, atol=0.01)
    plain = weights(tuned(backbone))
    monkeypatch.setattr(finetune, "_DISTILLED_ROWS", len(TEXTS))
    assert not torch.equal(plain, weights(tuned(backbone)))


def test_max_minutes_sets_the_steps_and_its_trial_leaves_no_trace(backbone, monkeypatch):
    def fitting(job, seconds):
        finetune.train(job, label=None)
        return round(seconds / 100)

    monkeypatch.setattr(finetune, "steps_within", fitting)
    expected = weights(tuned(backbone, epochs=2))
    # 7 steps less the margin are 6, which make 2 passes.
    assert torch.equal(weights(tuned(backbone, epochs=None, max_minutes=12)), expected)
    assert torch.equal(weights(tuned(backbone, epochs=2, max_minutes=1000)), expected)


def test_a_fine_tune_that_goes_wrong_gives_way_to_its_probe(backbone, tmp_path):
    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (task := tmp_path / "words.csv").write_text(f"text,label\n{rows}")
    settings = DownstreamSettings(
        methods=["probe", "finetune"], seeds=1, epochs=1, learning_rates=[10.0]
    )
    table = evaluate_encoder(backbone.name, task, settings).set_index("method")
    assert table.accuracy["finetune"] == table.accuracy["probe"] == 1
    assert "kept the probe" in table.chosen["finetune"]


def test_with_no_dev_split_the_probe_is_judged_on_rows_that_neither_trained_on(
    backbone, tmp_path, monkeypatch
):
    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (task := tmp_path / "words.csv").write_text(f"text,label\n{rows}")
    trained, overlaps, train, score = [], [], Methods._train, TaskWindows.score

    def training(self, run, chosen, recipe):
        trained.append(set(chosen))
        return train(self, run, chosen, recipe)

    def scoring(self, windows, source, seed, held):
        overlaps.append(trained[-1] & set(held))
        return score(self, windows, source, seed, held)

    monkeypatch.setattr(Methods, "_train", training)
    monkeypatch.setattr(TaskWindows, "score", scoring)
    settings = DownstreamSettings(methods=["finetune"], seeds=1, epochs=1)
    evaluate_encoder(backbone.name, task, settings)
    assert len(overlaps) >= 2 and not any(overlaps)


def test_bfloat16_takes_a_fine_tune_where_float32_does(backbone, monkeypatch):
    halfway, exact = (weights(tuned(backbone, epochs=count)) for count in (1, 2))
    monkeypatch.setattr(finetune, "_BF16_WIDTH", 1)
    monkeypatch.setattr(finetune, "has_bf16", lambda _: True)
    rounded = weights(tuned(backbone, epochs=2))
    assert 0 < (rounded - exact).norm() < 0.3 * (halfway - exact).norm()


def test_few_rows_move_a_table_with_text_vectors_gently_and_its_control_fully(
    tmp_path, monkeypatch
):
    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (task := tmp_path / "words.csv").write_text(f"text,label\n{rows}")
    save_encoder(folder := tmp_path / "encoder", knowing=True)
    moved, train = [], finetune.train

    def watched(job, **options):
        train(job, **options)
        moved.append(job.words.pieces.abs().max().item())

    monkeypatch.setattr(finetune, "train", watched)
    methods = ["finetune", "finetune_untrained"]
    settings = DownstreamSettings(methods=methods, seeds=1, epochs=1, batch_size=64, noise=1)
    for has_vectors in (False, True):
        config = AutoConfig.from_pretrained(folder)
        config.nawah_text_vectors = has_vectors
        config.save_pretrained(folder)
        evaluate_encoder(folder, task, settings)
    # Adagrad's first step is as long as its rate.
    assert np.array(moved) / moved[0] == pytest.approx([1, 1, 0.1, 1], rel=0.01)


def test_layers_are_dropped_where_they_add_little_or_on_request(tmp_path):
    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (task := tmp_path / "words.csv").write_text(f"text,label\n{rows}")

    def chosen(model, **options):
        methods = ["finetune", "finetune_untrained"]
        settings = DownstreamSettings(methods=methods, seeds=1, epochs=1, joint=True, **options)
        table = evaluate_encoder(model, task, settings, save_to=tmp_path / "saved", force=True)
        saved = AutoConfig.from_pretrained(tmp_path / "saved/words").num_hidden_layers
        (kept,) = set(table.layers)
        return kept, saved - 1  # The last one takes the mean.

    idle = save_encoder(tmp_path / "idle", knowing=True, layers=4)
    assert [chosen(idle), chosen(idle, layers=3), chosen(idle, layers=9)] == [
        (2, 2),
        (3, 3),
        (None, 4),
    ]
    model = AutoModel.from_pretrained(idle)
    short = Backbone(str(idle), 16, CPU).build(True, 0, 2).model.encoder.layer
    assert all(torch.equal(weights(short[n]), weights(model.encoder.layer[n])) for n in (0, -1))
    for matrix in (p for p in model.encoder.layer[1].parameters() if p.ndim == 2):
        torch.nn.init.normal_(matrix)
    model.save_pretrained(idle)
    assert chosen(idle) == (None, 4)
    with pytest.raises(InputError, match="to 1 layers"):
        chosen(save_encoder(tmp_path / "modern", "modernbert", layers=2), layers=1)


@pytest.mark.parametrize("negated", [True, False])
def test_noise_is_dropped_where_dev_shows_that_it_harms(backbone, tmp_path, negated, monkeypatch):
    # "w59" is a "not": it reverses the label that the other word has.
    random, noises, real = np.random.default_rng(0), [], finetune.fine_tune
    for split, count in [("train", 200), ("dev", 60), ("test", 60)]:
        draws = random.integers([2, 2, 20, 20], size=(count, 4))
        rows = [(f"w{a} w{59 - b} ك{c} ك{d}", a ^ (b * negated)) for a, b, c, d in draws]
        write(tmp_path / f"rule-{split}.csv", rows)

    def watched(*arguments, **options):
        noises.append(arguments[4].noise)
        real(*arguments, **options)

    monkeypatch.setattr(finetune, "fine_tune", watched)
    monkeypatch.setattr(spelling, "_OMIT", 0.6)  # So that a short test shows the harm
    settings = DownstreamSettings(methods=["finetune"], seeds=1, epochs=8, learning_rates=[0.02])
    (row,) = evaluate_encoder(backbone.name, tmp_path / "rule-*", settings).itertuples()
    assert row.accuracy > 0.85 and row.chosen.endswith(f"noise={int(not negated)}")
    assert noises == ([1, 0] if negated else [1])  # The winner is not trained again.
