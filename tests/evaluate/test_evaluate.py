import csv
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from nawah_lib.cli import main
from nawah_lib.evaluate import (
    DownstreamSettings,
    conclusion,
    evaluate_encoder,
    headline,
    write_model_card,
)
from nawah_lib.evaluate.classifiers import (
    MEAN_LAYOUTS,
    Linear,
    MeanClassifier,
    plan_batches,
    save_classifier,
)
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError

LABELS = ["=cmd", "health", "sport"]
STEMS = {"ar": "ك", "en": "w"}
WORDS = [f"{stem}{number}" for stem in STEMS.values() for number in range(60)]
CPU = torch.device("cpu")
LIGHT = DownstreamSettings(seeds=1, epochs=1, batch_size=32)


def save_encoder(folder, kind="bert", knowing=False):
    """A tiny encoder. A knowing one has learnt that word n belongs to label n % 3."""
    vocabulary = {word: i for i, word in enumerate(["<unk>", "<pad>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>"
    ).save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(vocabulary), pad_token_id=1, max_position_embeddings=16, **shape
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    if knowing:
        model.get_input_embeddings().weight.data[2:, :3] += torch.eye(3).repeat(40, 1)
    model.save_pretrained(folder)
    return folder


def write_task(folder, language, split, count, shift=0):
    """Each text has words of its label; a test also has those that training never saw."""
    random = np.random.default_rng([count, ord(language[0])])
    path = folder / f"toy-{language}-{split}.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in np.resize([0, 1, 2, 2], count):
            numbers = 3 * random.integers(20 if split == "test" else 10, size=random.integers(3, 8))
            text = " ".join(f"{STEMS[language]}{n + label}" for n in numbers)
            writer.writerow([text, LABELS[(label + shift) % 3]])
    return path


def write_english(folder, shift=0):
    return [write_task(folder, "en", "train", 64), write_task(folder, "en", "test", 40, shift)]


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("model"), knowing=True)


@pytest.fixture(scope="module")
def scored(knowing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for language in STEMS:
        write_task(folder, language, "train", 64), write_task(folder, language, "test", 40)
    arguments = ["--tasks", folder / "toy-*", "--out", folder / "out", "--save", folder / "saved"]
    assert main(["evaluate", *map(str, [knowing, *arguments]), "--epochs", "1"]) == 0
    return folder, read_csv(folder / "out" / "downstream.csv")


def stock_accuracy(folder, test_file):
    rows = pd.read_csv(test_file)
    answers = transformers.pipeline("text-classification", model=str(folder), device="cpu")(
        list(rows.text), truncation=True
    )
    return np.mean([answer["label"] for answer in answers] == rows.label)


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
    assert "toy, Arabic → English: the fine-tune gets 100.0% right" in conclusion(table)
    assert "pretraining helps" in conclusion(table)
    assert "pretraining helps" not in conclusion(table.assign(accuracy_low=0.5))
    assert list(headline(table).values()) == [1.0, 1.0]
    assert (folder / "out" / "downstream.png").read_bytes().startswith(b"\x89PNG")
    assert stock_accuracy(folder / "saved" / "toy-ar", folder / "toy-en-test.csv") == 1.0


@pytest.mark.parametrize(("kind", "head"), [("bert", "mean"), ("electra", "stock")])
def test_a_saved_classifier_gives_the_reported_score(tmp_path, kind, head):
    files, model = write_english(tmp_path), save_encoder(tmp_path / "model", kind)
    settings = LIGHT.replace(max_length=4, epochs=8, learning_rates=0.01)
    table = evaluate_encoder(model, files, settings, save_to=tmp_path).set_index("method")
    reported = table.accuracy["finetune"]
    assert table.chosen["finetune"] == f"lr=0.01 head={head}"
    assert max(0.6, table.accuracy["probe"]) < reported < 1
    assert stock_accuracy(tmp_path / "toy-en", files[1]) == pytest.approx(reported)
    assert f"| {100 * reported:.1f} (" in (tmp_path / "toy-en" / "README.md").read_text("utf-8")


@pytest.mark.parametrize("kind", MEAN_LAYOUTS)
def test_the_stock_model_has_the_mean_classifiers_logits(tmp_path, kind):
    backbone = Backbone(str(save_encoder(tmp_path / "model", kind)), 128, CPU)
    random = np.random.default_rng(0)
    head = Linear(random.normal(size=(3, 16)), random.normal(size=3))
    ours = MeanClassifier(backbone.build(trained=True, seed=0), head)
    save_classifier(ours, backbone, LABELS, tmp_path / "saved")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    rows = backbone.tokenize(["w1 w2", " ".join(WORDS), "w3", "w9 w8 w7"], "")
    assert len(rows[1]) == (14 if kind.endswith(("roberta", "camembert")) else 16)
    alone = [stock(torch.tensor([row])).logits[0].detach().numpy() for row in rows]
    np.testing.assert_allclose(backbone.apply(ours, rows), alone, atol=1e-3)


def test_test_labels_choose_nothing_and_runs_repeat(tmp_path):
    model = save_encoder(tmp_path / "model")
    settings = LIGHT.replace(learning_rates=[1e-9, 0.01], epochs=3)
    tables, weights = [], []
    for shift in (0, 1):
        tables.append(
            evaluate_encoder(model, write_english(tmp_path, shift), settings, save_to=tmp_path)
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


@pytest.mark.parametrize("count", [1, 17, 300])
def test_an_epoch_has_every_text_once_and_little_padding(count):
    lengths = np.random.default_rng(0).integers(5, 100, size=count)
    steps = plan_batches(lengths, 16, 2, seed=0)
    assert sorted(np.concatenate(steps[: len(steps) // 2])) == list(range(count))
    assert max(map(len, steps)) <= 16
    if count == 300:
        assert sum(len(step) * lengths[step].max() for step in steps) < 1.2 * 2 * lengths.sum()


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


def test_saving_never_replaces_a_strangers_folder(knowing, tmp_path):
    (tmp_path / "toy-en").mkdir()
    (tmp_path / "toy-en" / "README.md").write_text("mine")
    with pytest.raises(InputError, match="taken by something else"):
        evaluate_encoder(knowing, write_english(tmp_path), save_to=tmp_path)
    assert (tmp_path / "toy-en" / "README.md").read_text() == "mine"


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
    assert "| toy, English → Arabic | 40 | 50.0 (" in card
    assert "model-written" not in card
    sample = write_model_card(tmp_path, languages=["ar"], facts={}, on_sample=True)
    assert "model-written and model-labelled" in sample.read_text("utf-8")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_classifier_fine_tuned_on_cuda_works_on_a_cpu(knowing, tmp_path):
    files = write_english(tmp_path)
    table = evaluate_encoder(knowing, files, LIGHT, device="cuda", save_to=tmp_path)
    assert table.accuracy.iloc[-1] == stock_accuracy(tmp_path / "toy-en", files[1]) == 1.0
