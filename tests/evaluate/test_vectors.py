"""A model's text vectors are those of sentence-transformers, in every place that computes them."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers

from nawah_lib import PretrainSettings
from nawah_lib.evaluate import evaluate_encoder, export_model, load_predictor, methods
from nawah_lib.evaluate.encoder import Backbone, embed
from nawah_lib.runs import files
from nawah_lib.runs.errors import InputError
from tests.evaluate.test_ship import TEXTS, WORDS, run_alone, save_model
from tests.evaluate.toys import CPU, LIGHT, windows, write_english

SentenceTransformer = pytest.importorskip("sentence_transformers").SentenceTransformer
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
EMBEDDINGS = {
    "modality_config": {"text": {"method": "forward", "method_output_name": ["hidden_states", 0]}},
    "module_output_name": "token_embeddings",
}


def save_modules(folder, *later, kind="bert", **options):
    first = modules.Transformer(str(save_model(folder / "base", kind)), **options)
    SentenceTransformer(modules=[first, *later], device="cpu").save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def word_weights():
    weights = {word: 0.2 + number % 5 for number, word in enumerate(WORDS[5:])}
    return modules.WordWeights(["<unk>", "<pad>", "</s>", *WORDS], weights, 0.5)


def oracle(folder, texts=TEXTS, **options):
    options |= {"processing_kwargs": {"text": {"split_special_tokens": True}}}
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(texts, **options)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A model laid out as the shipped one is, in float16, whose vectors need no layer."""
    later = word_weights(), modules.Pooling(32), modules.Dense(32, 8, False, None)
    folder = save_modules(
        tmp_path_factory.mktemp("table"), *later, modules.Normalize(), **EMBEDDINGS
    )
    transformers.AutoModel.from_pretrained(folder).half().save_pretrained(folder)
    return folder


def test_embed_the_scores_and_the_predictor_give_the_modules_vectors(table):
    expected, backbone = oracle(table), Backbone(str(table), 64, CPU)
    assert expected.shape == (len(TEXTS), 8) and backbone.has_modules
    tokenizer = transformers.AutoTokenizer.from_pretrained(table, split_special_tokens=True)
    for found in (
        embed(backbone.build().model, tokenizer, TEXTS),
        backbone.apply(backbone.vectors(), windows(backbone, TEXTS)),
        load_predictor(table).vectors(TEXTS),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_probe_reads_the_modules_vectors_and_a_fine_tune_the_last_states(
    table, tmp_path, monkeypatch
):
    widths, fit = [], methods.fit_probe
    monkeypatch.setattr(methods, "fit_probe", lambda x, *a: widths.append(x.shape[1]) or fit(x, *a))
    evaluate_encoder(table, write_english(tmp_path), LIGHT.replace(methods=["probe", "finetune"]))
    assert list(dict.fromkeys(widths)) == [8, 32]


def test_an_untrained_control_has_nothing_of_the_trained_modules(table):
    backbone = Backbone(str(table), 64, CPU)
    trained, first, again, second = (
        backbone.vectors(*one) for one in [(True, 0), (False, 0), (False, 0), (False, 1)]
    )
    assert trained.word_weights is not None and first.word_weights is None
    assert torch.equal(first.after[0].weight, again.after[0].weight)
    assert not any(torch.equal(first.after[0].weight, m.after[0].weight) for m in (trained, second))


def test_cached_scores_depend_on_the_modules(table, tmp_path):
    copy = shutil.copytree(table, tmp_path / "copy")
    same, before = (Backbone(str(one), 64, CPU).identity(True) for one in (copy, table))
    edit(copy / "2_Pooling/config.json", pooling_mode="max")
    assert same == before != Backbone(str(copy), 64, CPU).identity(True)


@pytest.mark.parametrize("weighted", [False, True])
def test_every_pooling_and_projection_is_exported(tmp_path, weighted):
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES[::-1])
    later = [*[word_weights()] * weighted, pooling, modules.Dense(192, 16), modules.Dense(16, 4)]
    folder = save_modules(tmp_path, *later)
    export_model(folder, tmp_path / "onnx", texts=TEXTS[:3])
    np.testing.assert_allclose(run_alone(tmp_path / "onnx", TEXTS), oracle(folder), atol=1e-4)


@pytest.mark.parametrize("kind", ["albert", "distilbert", "roberta"])
def test_the_first_hidden_states_are_each_architectures_own(tmp_path, kind):
    folder = save_modules(tmp_path, modules.Pooling(32), kind=kind, **EMBEDDINGS)
    np.testing.assert_allclose(load_predictor(folder).outputs(TEXTS), oracle(folder), atol=1e-5)


def test_files_of_an_older_sentence_transformers_are_read(tmp_path):
    folder = save_modules(tmp_path, modules.Pooling(32), dense := modules.Dense(64, 4))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    older = {
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **flags},
        "sentence_bert_config.json": {"max_seq_length": 14, "do_lower_case": True},
    }
    for name, options in older.items():
        (folder / name).write_text(json.dumps(options))
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(dense.state_dict(), folder / "2_Dense/pytorch_model.bin")
    predictor, texts = load_predictor(folder), [text.upper() for text in TEXTS[:9]]
    assert predictor.max_length == 14
    np.testing.assert_allclose(predictor.outputs(texts), oracle(folder, texts), atol=1e-5)


def test_an_export_of_a_word_table_holds_no_layer_and_ignores_a_texts_neighbours(table, tmp_path):
    export_model(table, tmp_path / "onnx", int8=True, texts=TEXTS)
    nodes = [node.op_type for node in onnx.load(tmp_path / "onnx/model.onnx").graph.node]
    assert sum("MatMul" in kind or kind in ("Gemm", "Softmax") for kind in nodes) == 1
    exported = load_predictor(tmp_path / "onnx")
    together = exported.vectors(TEXTS)
    np.testing.assert_allclose(together, oracle(table), atol=0.02)
    np.testing.assert_allclose(exported.vectors(TEXTS[3]), together[3:4], atol=1e-6)
    assert exported.batch_size > 1


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("modules.json", "sentence_transformers.models.LSTM", "models.LSTM"),
        ("modules.json", "mine.Dense", "mine.Dense"),
        ("2_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("3_Dense/config.json", {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        ("3_Dense/config.json", {"module_input_name": "token_embeddings"}, "other features"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "default_prompt_name"),
    ],
)
def test_other_modules_are_refused_by_name(table, tmp_path, file, changes, named):
    path = shutil.copytree(table, tmp_path / "copy") / file
    if isinstance(changes, str):
        listed = json.loads(path.read_bytes())
        listed[3]["type"] = changes
        path.write_text(json.dumps(listed))
    else:
        edit(path, **changes)
    with pytest.raises(InputError, match=named):
        export_model(tmp_path / "copy", tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


def test_pretrained_names_the_shipped_encoder(table, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "pretrained", lambda: table)
    monkeypatch.chdir(tmp_path)
    export_model("pretrained", "onnx", texts=TEXTS[:3])
    for name in ("pretrained", "onnx"):
        np.testing.assert_allclose(load_predictor(name).vectors(TEXTS), oracle(table), atol=1e-5)
    assert Backbone("pretrained", 64, CPU).public_name == "pretrained"
    settings = PretrainSettings(init_from="pretrained")
    assert settings.init_from == str(table)
    assert settings.model_dump(mode="json")["init_from"] == "pretrained"
