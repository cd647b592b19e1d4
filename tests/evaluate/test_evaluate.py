import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_model, save_model

from nawah_lib.cli import main
from nawah_lib.evaluate import (
    conclusion,
    evaluate_encoder,
    headline,
    score_predictions,
    write_model_card,
)
from nawah_lib.evaluate.calibration import Calibration
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.finetune import LinearClassifier
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.saved import MEAN_LAYOUTS, check_stock, save_classifier
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.folder import tokenizer_fingerprint
from tests.evaluate.toys import (
    CPU,
    LABELS,
    LIGHT,
    STEMS,
    WORDS,
    save_encoder,
    stock_accuracy,
    windows,
    write_english,
    write_task,
)


@pytest.fixture(scope="module")
def scored(knowing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for language in STEMS:
        write_task(folder, language, "train", 64), write_task(folder, language, "test", 40)
    arguments = ["--tasks", folder / "toy-*", "--out", folder / "out", "--save", folder / "saved"]
    assert (
        main(["evaluate", *map(str, [knowing, *arguments]), "--epochs", "1", "--noise", "1"]) == 0
    )
    return folder, read_csv(folder / "out" / "downstream.csv")


def test_every_method_is_scored_within_and_across_languages(scored):
    folder, table = scored
    rows = table.set_index(["train_language", "test_language", "method"]).sort_index()
    assert len(rows) == 2 * 2 * 6
    assert set(table.seeds[table.method.str.match("probe|finetune")]) == {3}
    assert table.accuracy.between(table.accuracy_low, table.accuracy_high).all()
    assert set(table.accuracy[table.method == "majority"]) == {0.5}
    assert rows.accuracy["en", "en", "tfidf"] > 0.8
    for pair in [("ar", "en"), ("en", "ar")]:  # Only the pretrained weights join the languages.
        for method in ("probe", "finetune"):
            ours, untrained = rows.loc[*pair, method], rows.loc[*pair, f"{method}_untrained"]
            assert ours.accuracy > 0.95 > 0.6 > untrained.accuracy
            assert ours.gain == pytest.approx(ours.accuracy - untrained.accuracy, abs=1e-5)
    assert "toy, Arabic → English: 100.0% of texts right (Fine-tune)" in conclusion(table)
    assert conclusion(table).endswith("was not searched for test texts.")
    assert headline(table) == {
        f"{method} accuracy: toy, {language}": rows.accuracy[code, code, name]
        for code, language in [("ar", "Arabic"), ("en", "English")]
        for name, method in [("finetune", "Fine-tune"), ("tfidf", "TF-IDF")]
    }
    assert (folder / "out" / "downstream.png").read_bytes().startswith(b"\x89PNG")
    assert stock_accuracy(folder / "saved" / "toy-ar", folder / "toy-en-test.csv") == 1.0


def test_the_predictions_are_the_test_files_rows_and_give_the_table_again(scored):
    folder, table = scored
    answers = read_csv(folder / "out" / "predictions.csv")
    assert len(answers) == 4 * 40 * (2 + 4 * 3) and not answers.leaked.any()
    assert set(answers.seed) == {1234, 1235, 1236}
    english = answers[answers.test_language == "en"]
    assert list(english.label) == list(pd.read_csv(folder / "toy-en-test.csv").label[english.row])
    right = (answers.label == answers.prediction).groupby(
        [answers.train_language, answers.test_language, answers.method], sort=False
    )
    assert list(right.mean()) == pytest.approx(list(table.accuracy), abs=1e-6)
    assert score_predictions(answers).gain_low.equals(table.gain_low)


def test_a_model_that_knows_the_task_beats_untrained_ones_and_an_untrained_one_does_not(
    knowing, tmp_path
):
    files = [write_task(tmp_path, "en", "train", 64), write_task(tmp_path, "en", "test", 400)]
    settings = LIGHT.replace(seeds=5, epochs=0)
    table = evaluate_encoder(knowing, files, settings)
    assert list(table.seeds) == [1, 1, 15, 5]
    assert "beats untrained" in conclusion(table)
    assert "Best score: Probe." in conclusion(table)
    words = conclusion(evaluate_encoder(save_encoder(tmp_path / "model"), files, settings))
    assert "is not shown to differ from untrained ones" in words
    assert "the best baseline (TF-IDF)" in words and "is beaten by that baseline" in words


@pytest.mark.parametrize("kind", ["modernbert", "roformer"])
def test_another_architecture_is_scored_and_saved_as_itself(tmp_path, kind):
    files, model = write_english(tmp_path), save_encoder(tmp_path / "model", kind, knowing=True)
    table = evaluate_encoder(model, files, LIGHT, save_to=tmp_path).set_index("method")
    assert table.accuracy["probe"] == 1 > 0.9 > table.accuracy["probe_untrained"]
    assert stock_accuracy(tmp_path / "toy-en", files[1]) == table.accuracy["finetune"]
    assert transformers.AutoConfig.from_pretrained(tmp_path / "toy-en").model_type == kind
    assert Backbone(str(model), 8, CPU).build(False, 0).model.config.model_type == kind
    card = write_model_card(model, languages=["en"], facts={}).read_text("utf-8")
    assert f"a {kind}formaskedlm pretrained" in card.lower() and "pipeline(" in card


class ByLabel(transformers.BertForMaskedLM):
    """Reads only the label of a word, which its weights alone do not say."""

    def forward(self, input_ids, **others):
        return super().forward(input_ids % 3 + 2, **others)


class BagConfig(transformers.PreTrainedConfig):
    model_type = "bag"


class Bag(transformers.PreTrainedModel):
    """An architecture that transformers has never heard of, with no base model."""

    config_class = BagConfig

    def __init__(self, config):
        super().__init__(config)
        self.words, self.head = torch.nn.Embedding(122, 8), torch.nn.Linear(8, 122)
        self.scale = torch.nn.Parameter(torch.ones(8))

    def get_input_embeddings(self):
        return self.words

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask=None):
        return (self.head(self.scale * self.words(input_ids % 3)),)


def builder(kind, folder):
    def build():
        if kind == "bag":
            return Bag(BagConfig())
        config = transformers.BertConfig.from_pretrained(folder)
        if kind == "subclass":
            return ByLabel(config)
        model = transformers.BertForMaskedLM(config)
        words = model.bert.embeddings.word_embeddings
        words.register_forward_pre_hook(lambda _, ids: ids[0] % 3 + 2)
        if kind == "wrapped":
            attention = model.bert.encoder.layer[0].attention.self
            attention.query = torch.nn.Sequential(attention.query, torch.nn.Linear(16, 16))
        return model

    def loader(name):
        load_model(model := build(), f"{name}/model.safetensors")
        return model

    model = build()
    model.config.architectures = [type(model).__name__]
    model.config.nawah_tokenizer_fingerprint = tokenizer_fingerprint(folder)
    model.config.save_pretrained(folder)
    save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
    return build, loader


@pytest.mark.parametrize("kind", ["subclass", "hooked", "wrapped", "bag"])
def test_a_users_own_model_and_its_controls_run_through_their_own_forward(tmp_path, kind):
    folder, files = save_encoder(tmp_path / "model"), write_english(tmp_path)
    build, loader = builder(kind, folder)
    own = {"loader": loader, "untrained": build if kind in ("subclass", "bag") else None}
    table = evaluate_encoder(folder, files, LIGHT, **own)
    # A stock BERT with random weights gets about 65% here.
    assert table.accuracy[table.method.str.match("probe|finetune")].min() > 0.95
    with pytest.raises(InputError, match="cannot become a stock classifier"):
        evaluate_encoder(folder, files, LIGHT, save_to=tmp_path, **own)
    if kind != "hooked":
        with pytest.raises(InputError, match="`loader`|cannot be loaded"):
            evaluate_encoder(folder, files, LIGHT)
    card = write_model_card(folder, languages=["en"], facts={}, stock=kind in ("subclass", "bag"))
    assert f"A {type(build()).__name__} pretrained" in card.read_text("utf-8")
    assert "pipeline(" not in card.read_text("utf-8")


def test_each_control_has_weights_of_its_own_whatever_the_functions_do(knowing, tmp_path):
    def load(name=knowing):
        return transformers.BertForMaskedLM.from_pretrained(name)

    for untrained in (None, load):
        backbone = Backbone(str(knowing), 8, CPU, load, untrained)
        check_stock(backbone)
        weights = [backbone.build(False, seed).model.state_dict() for seed in (1, 1, 2)]
        for name, trained in load().state_dict().items():
            first, again, other = (one[name] for one in weights)
            assert torch.equal(first, again)
            if trained.ndim == 2:
                assert not torch.equal(first, other) and not torch.equal(first, trained)
                assert first.std() == pytest.approx(0.02, rel=0.4)
    model = load()
    with pytest.raises(InputError, match="a new model at each call"):
        Backbone(str(knowing), 8, CPU, lambda _: model)
    with pytest.raises(InputError, match="nothing says how scale is"):
        Backbone(str(knowing), 8, CPU, lambda _: Bag(BagConfig()))


def test_a_cached_model_of_the_hub_is_found_offline(knowing, tmp_path, monkeypatch):
    cache, commit = tmp_path / "models--owner--repo", "0" * 40
    shutil.copytree(knowing, cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    table = evaluate_encoder("owner/repo", write_english(tmp_path), LIGHT.replace(epochs=0))
    assert table.accuracy.iloc[-1] == 1


@pytest.mark.parametrize(("kind", "head"), [("bert", "mean"), ("electra", "stock")])
def test_a_saved_classifier_gives_the_reported_score(tmp_path, kind, head):
    files, model = write_english(tmp_path), save_encoder(tmp_path / "model", kind)
    settings = LIGHT.replace(
        max_length=8, epochs=8, learning_rates=0.01, methods=["probe", "finetune"]
    )
    table = evaluate_encoder(model, files, settings, save_to=tmp_path).set_index("method")
    reported = table.accuracy["finetune"]
    config = json.loads((tmp_path / "toy-en/tokenizer_config.json").read_bytes())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"  # Transformers 4 has it too.
    assert table.chosen["finetune"] == f"lr=0.01 head={head}"
    assert max(0.6, table.accuracy["probe"]) <= reported < 1
    assert stock_accuracy(tmp_path / "toy-en", files[1]) == pytest.approx(reported)
    assert f"| {100 * reported:.1f} (" in (tmp_path / "toy-en" / "README.md").read_text("utf-8")


@pytest.mark.parametrize("kind", MEAN_LAYOUTS)
def test_the_stock_model_has_the_mean_classifiers_logits(tmp_path, kind):
    backbone = Backbone(str(save_encoder(tmp_path / "model", kind)), 128, CPU)
    random = np.random.default_rng(0)
    head = Linear(random.normal(size=(3, 16)), random.normal(size=3))
    ours = LinearClassifier(backbone.build(trained=True, seed=0), head)
    save_classifier(ours, backbone, LABELS, tmp_path / "saved", Calibration())
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    rows = windows(backbone, ["w1 w2", " ".join(WORDS), "w3", "w9 w8 w7"])
    assert len(rows[1].ids) == (14 if kind.endswith(("roberta", "camembert")) else 16)
    alone = [stock(torch.tensor([row.ids])).logits[0].detach().numpy() for row in rows]
    np.testing.assert_allclose(backbone.apply(ours, rows), alone, atol=1e-3)


def test_test_labels_choose_nothing_and_runs_repeat(tmp_path):
    model = save_encoder(tmp_path / "model")
    settings = LIGHT.replace(learning_rates=[1e-9, 0.01], epochs=3, methods=["probe", "finetune"])
    tables, weights = [], []
    for shift in (0, 1):
        tables.append(
            evaluate_encoder(
                model, write_english(tmp_path, shift), settings, save_to=tmp_path, force=True
            )
        )
        weights.append((tmp_path / "toy-en" / "model.safetensors").read_bytes())
    assert weights[0] == weights[1]
    assert tables[0].chosen.equals(tables[1].chosen)
    assert tables[0].chosen.iloc[-1] == "lr=0.01 head=mean"
    assert tables[0].accuracy.iloc[-1] > 0.6 > tables[1].accuracy.iloc[-1]


def test_a_loader_gives_the_encoder_and_a_language_may_have_tests_only(knowing, tmp_path):
    files = [*write_english(tmp_path), write_task(tmp_path, "ar", "test", 40)]
    table = evaluate_encoder(
        save_encoder(tmp_path / "model"),
        files,
        LIGHT.replace(epochs=0),
        loader=lambda _: transformers.AutoModelForMaskedLM.from_pretrained(knowing),
    )
    assert set(table.train_language) == {"en"}
    assert table.accuracy[table.method == "probe"].tolist() == [1.0, 1.0]
    assert not table.method.str.startswith("finetune").any()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: (m / "config.json").unlink(), "holds no config.json"),
        (lambda m: (m / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (lambda m: [f.unlink() for f in m.glob("tokenizer*")], "tokenizer"),
        (
            lambda m: transformers.BertConfig.from_pretrained(
                m, num_hidden_layers=2
            ).save_pretrained(m),
            "weights are missing",
        ),
    ],
)
def test_a_damaged_model_is_refused(knowing, tmp_path, damage, message):
    model = shutil.copytree(knowing, tmp_path / "model")
    damage(model)
    with pytest.raises(InputError, match=message):
        evaluate_encoder(model, write_english(tmp_path))


def test_a_tokenizer_that_is_written_in_python_is_refused(tmp_path):
    config = transformers.BertConfig(vocab_size=384, hidden_size=12, num_hidden_layers=1)
    transformers.BertModel(config).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="tokenizer.json"):
        evaluate_encoder(tmp_path / "model", write_english(tmp_path))


def test_the_callers_random_streams_are_left_alone(knowing, tmp_path):
    torch.manual_seed(5), np.random.seed(5)  # noqa: NPY002
    expected = torch.rand(1).item(), np.random.rand()  # noqa: NPY002
    torch.manual_seed(5), np.random.seed(5)  # noqa: NPY002
    evaluate_encoder(knowing, write_english(tmp_path), LIGHT.replace(methods=["finetune"]))
    assert (torch.rand(1).item(), np.random.rand()) == expected  # noqa: NPY002


@pytest.mark.parametrize("key", [{"nawah_masked_head": False}, {"ngram_orders": [2, 3]}])
def test_a_card_offers_no_call_that_would_run_another_model(tmp_path, key):
    config = {"architectures": ["BertForMaskedLM"], **key}
    (tmp_path / "config.json").write_text(json.dumps(config))
    card = write_model_card(tmp_path, languages=["en"], facts={}).read_text("utf-8")
    assert "fill-mask" not in card and "stock transformers" not in card
    assert ("load_memory_model(" in card) == ("library_name" not in card) == ("ngram_orders" in key)


def test_the_model_card_holds_the_given_figures_as_text(scored, tmp_path):
    held_out = pd.DataFrame(
        {"step": [0, 9], "language": "ar", "loss": [9.5, 6.25], "accuracy": 0.125}
    )
    facts = {"Parameters": 5_993_600, "Corpus": "<b>|*.gz"}
    path = write_model_card(
        tmp_path, languages=["ar", "no"], facts=facts, held_out=held_out, downstream=scored[1]
    )
    _, front, card = path.read_text("utf-8").split("---\n", 2)
    assert yaml.safe_load(front)["language"] == ["ar", "no"]
    assert "| Parameters | 5,993,600 |\n| Corpus | \\<b\\>\\|\\*.gz |" in card
    assert "| Arabic | 6.250 | 12.5% |" in card
    assert "9.500" not in card
    assert "| toy, English → Arabic | 40 | Majority class | 50.0 (" in card
    assert "model-written" not in card
    sample = write_model_card(tmp_path, languages=["ar"], facts={}, on_sample=True)
    assert "model-written and model-labelled" in sample.read_text("utf-8")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_classifier_fine_tuned_on_cuda_works_on_a_cpu(knowing, tmp_path):
    files = write_english(tmp_path)
    table = evaluate_encoder(knowing, files, LIGHT, device="cuda", save_to=tmp_path)
    assert table.accuracy.iloc[-1] == stock_accuracy(tmp_path / "toy-en", files[1]) == 1.0
