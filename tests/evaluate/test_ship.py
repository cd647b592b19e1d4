import copy
import csv
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from nawah_lib.cli import main
from nawah_lib.evaluate import export, serve
from nawah_lib.evaluate.calibration import Calibration
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.export import Int8Embedding, export_model
from nawah_lib.evaluate.finetune import LinearClassifier
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.saved import _with_mean_layer, save_classifier
from nawah_lib.evaluate.serve import load_predictor, predict_file
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from tests.evaluate.toys import windows, write_xlsx

LABELS = ["007", "=cmd", "NA"]
WORDS = [f"{stem}{number}" for stem in "كw" for number in range(30)]
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(WORDS, RANDOM.integers(1, 11))) for _ in range(40)] + ["w1 </s>"]
CALIBRATION = Calibration(temperature=2.0, threshold=1.25, examples=100, on="the dev split")


def save_model(folder, kind="bert", auto=transformers.AutoModelForMaskedLM, **options):
    specials = {"unk_token": "<unk>", "pad_token": "<pad>", "sep_token": "</s>"}
    vocabulary = {word: i for i, word in enumerate([*specials.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("</s>", 2))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * ("nawah_pair" in options)]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=names, **specials
    ).save_pretrained(folder)
    options |= {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    options |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 32}
    options |= {"max_position_embeddings": 64, "initializer_range": 0.2, "pad_token_id": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(vocabulary), **options)
    auto.from_config(config).save_pretrained(folder)
    return folder


def save_router(folder, kind="bert", released=False):
    """Return a classifier's folder, and the logits that it gave before it was saved."""
    backbone = Backbone(str(save_model(folder / "base", kind)), 12, torch.device("cpu"))
    head = Linear(np.random.default_rng(0).normal(size=(3, 32)) / 2, np.array([0.1, 0.0, -0.2]))
    model = LinearClassifier(backbone.build(True, 0), head)
    if released:  # Commit 8de3197 wrote no calibration, and none of our keys.
        _with_mean_layer(model, LABELS).save_pretrained(folder / "saved")
        backbone.tokenizer.model_max_length = backbone.max_length
        backbone.tokenizer.save_pretrained(folder / "saved")
    else:
        save_classifier(model, backbone, LABELS, folder / "saved", CALIBRATION)
    return folder / "saved", backbone.apply(model, windows(backbone, TEXTS))


def run_alone(folder, texts):
    """Run an export as its users do."""
    rows = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    feed = {"input_ids": [r.ids for r in rows], "attention_mask": [r.attention_mask for r in rows]}
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, feed)[0]


def nawah(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    return save_router(tmp_path_factory.mktemp("router"))


@pytest.fixture(scope="module")
def exported(router):
    out, texts = router[0].with_name("onnx"), router[0].with_name("texts.txt")
    texts.write_text("\n".join(TEXTS), "utf-8")
    assert nawah("export", router[0], "-o", out, "--int8", "--texts", texts) == 0
    return out


@pytest.fixture
def predict(exported, tmp_path):
    def run(name, content, *options):
        (tmp_path / name).write_text(content, "utf-8")
        out = tmp_path / "out.csv"
        assert nawah("predict", exported, tmp_path / name, "-o", out, *options) == 0
        with out.open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))

    return run


def test_predict_and_a_stock_pipeline_give_the_calibrated_score(router, tmp_path):
    (folder, logits), texts, out = router, tmp_path / "texts.txt", tmp_path / "out.csv"
    texts.write_text("\n".join(TEXTS), "utf-8")
    assert nawah("predict", folder, texts, "-o", out) == 0
    table, expected = (
        read_csv(out, dtype={"prediction": str, "best_label": str}),
        softmax(logits / 2, axis=1),
    )
    assert list(table) == ["text", "prediction", "confidence", "rejected", "best_label", "windows"]
    assert list(table.text) == TEXTS
    assert list(table.best_label) == [LABELS[number] for number in logits.argmax(axis=1)]
    assert table.prediction.equals(table.best_label.mask(table.rejected))
    np.testing.assert_allclose(table.confidence, expected.max(axis=1), atol=1e-4)
    assert list(table.rejected) == list(-np.log(expected).mean(axis=1) < 1.25)
    assert 0 < table.rejected.mean() < 1
    stock = transformers.pipeline("text-classification", model=str(folder), device="cpu")
    scores = [answer["score"] for answer in stock(TEXTS, truncation=True)]
    np.testing.assert_allclose(scores, table.confidence, atol=1e-4)


def test_a_text_in_nfd_is_predicted_as_it_would_be_trained_on(router):
    # Apart from its stroke, the sign would be two tokens.
    answers = load_predictor(router[0]).predict(["w1 \u2260 w2", " w1 =\u0338 w2", "w1 = ? w2"])
    assert answers.confidence[0] == pytest.approx(answers.confidence[1])
    assert answers.confidence[0] != pytest.approx(answers.confidence[2])


def test_a_released_classifier_is_exported_and_is_called_uncalibrated(tmp_path, capsys):
    folder, logits = save_router(tmp_path, released=True)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), "utf-8")
    assert nawah("predict", folder, tmp_path / "texts.txt", "-o", tmp_path / "out.csv") == 0
    assert "is not calibrated" in capsys.readouterr().err
    table = read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(table.confidence, softmax(logits, axis=1).max(axis=1), atol=1e-4)
    assert not table.rejected.any()
    export_model(folder, tmp_path / "onnx", texts=TEXTS[:9])
    np.testing.assert_allclose(run_alone(tmp_path / "onnx", TEXTS), logits, atol=1e-3)


@pytest.mark.parametrize("kind", ["roberta", "distilbert"])
def test_an_export_gives_the_logits_at_any_batch_and_length(kind, tmp_path):
    folder, logits = save_router(tmp_path, kind)
    record = export_model(folder, tmp_path / "onnx", texts=TEXTS[:3])
    assert record["agreement"]["same_label"] == 1
    np.testing.assert_allclose(run_alone(tmp_path / "onnx", TEXTS), logits / 2, atol=1e-3)
    np.testing.assert_allclose(run_alone(tmp_path / "onnx", TEXTS[-1:]), logits[-1:] / 2, atol=1e-3)


def test_int8_stays_close_and_needs_no_torch(router, exported, tmp_path):
    expected = softmax(router[1] / 2, axis=1)
    assert np.abs(softmax(run_alone(exported, TEXTS), axis=1) - expected).max() < 0.05
    (tmp_path / "in.txt").write_text("\n".join(TEXTS), "utf-8")
    code = (
        "import sys; from nawah_lib.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    arguments = ["predict", exported, tmp_path / "in.txt", "-o", tmp_path / "out.csv"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    table = read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(table.confidence, expected.max(axis=1), atol=0.05)
    energy = -np.log(expected).mean(axis=1)
    clear = np.abs(energy - 1.25) > 0.02
    assert list(table.rejected[clear]) == list(energy[clear] < 1.25)
    alone = load_predictor(exported).predict(TEXTS[:1])
    assert alone.confidence[0] == pytest.approx(table.confidence[0], abs=1e-6)


def test_large_dimensions_do_not_round_the_small_ones_away():
    table = 0.01 * torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    table[:, :2] += torch.tensor([8.0, -8.0])
    table[:, 2] = 0
    assert (Int8Embedding(table)(torch.arange(500)) - table).abs().max() < 3e-4


def test_an_encoder_is_exported_as_its_mean_state(tmp_path):
    folder = save_model(tmp_path / "base")
    export_model(folder, tmp_path / "onnx", texts=TEXTS[:3])
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        means = [model(**tokenizer(t, return_tensors="pt"))[0][0].mean(0) for t in TEXTS[:9]]
    np.testing.assert_allclose(run_alone(tmp_path / "onnx", TEXTS[:9]), np.stack(means), atol=1e-4)
    with pytest.raises(InputError, match="does not label whole texts"):
        load_predictor(tmp_path / "onnx").predict(TEXTS)


def test_a_model_that_normalises_before_each_layer_is_quantised(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    folder = save_model(tmp_path / "base", "roberta-prelayernorm", auto)
    record = export_model(folder, tmp_path / "onnx", int8=True, texts=TEXTS)
    assert record["agreement"]["largest_difference"] < 0.05


def test_a_tagger_is_exported_with_logits_for_each_token(tmp_path):
    auto = transformers.AutoModelForTokenClassification
    folder = save_model(tmp_path / "base", auto=auto, num_labels=3)
    export_model(folder, tmp_path / "onnx", texts=TEXTS[:9])
    expected = auto.from_pretrained(folder)(torch.tensor([[2, 3, 4, 2]])).logits.detach()
    np.testing.assert_allclose(run_alone(tmp_path / "onnx", ["ك0 ك1"]), expected, atol=1e-4)


def test_pairs_keep_their_segments_and_may_have_several_labels(tmp_path):
    auto, several = transformers.AutoModelForSequenceClassification, "multi_label_classification"
    options = {"nawah_pair": True, "problem_type": several, "id2label": dict(enumerate("abcdef"))}
    folder, pairs = save_model(tmp_path / "base", auto=auto, **options), tmp_path / "pairs.csv"
    pairs.write_text(f"premise,hypothesis\n{TEXTS[0]},{TEXTS[1]}\n", "utf-8")
    assert nawah("export", folder, "-o", tmp_path / "onnx") == 0
    assert nawah("predict", tmp_path / "onnx", pairs, "-o", tmp_path / "out.csv") == 0
    stock = transformers.pipeline("text-classification", model=str(folder), device="cpu")
    scores = stock({"text": TEXTS[0], "text_pair": TEXTS[1]}, top_k=None)
    (row,) = read_csv(tmp_path / "out.csv").itertuples()
    assert row.prediction == "|".join(sorted(s["label"] for s in scores if s["score"] > 0.5))
    sure = np.prod([max(s["score"], 1 - s["score"]) for s in scores])
    assert row.confidence == pytest.approx(sure, abs=1e-4)
    with pytest.raises(InputError, match="pairs"):
        load_predictor(tmp_path / "onnx").predict(TEXTS)
    gaps = load_predictor(folder).predict(np.array([("w1", None), ("w1", ""), (None, np.nan)]))
    assert gaps.confidence[0] == pytest.approx(gaps.confidence[1]) and not gaps.windows[2]


def test_a_bad_export_is_refused_and_leaves_the_old_one(router, exported, monkeypatch):
    before = (exported / "model.onnx").read_bytes()
    monkeypatch.setattr(export, "Int8Embedding", lambda table: Int8Embedding(table.flip(1)))
    with pytest.raises(InputError, match="nothing was written. Export it without int8"):
        export_model(router[0], exported, int8=True, texts=TEXTS)
    assert (exported / "model.onnx").read_bytes() == before
    with pytest.raises(InputError, match="the input"):
        export_model(router[0], router[0])


def test_an_export_that_is_right_only_in_batches_is_refused(router, tmp_path, monkeypatch):
    def load(folder):
        real = load_predictor(folder)
        return replace(real, run=lambda b: real.run(b) * (1 if len(b["input_ids"]) > 1 else -1))

    monkeypatch.setattr(export, "load_predictor", load)
    with pytest.raises(InputError, match="on single texts .* nothing was written"):
        export_model(router[0], tmp_path / "onnx", texts=TEXTS[:8])


def test_an_export_is_refused_though_all_its_vectors_point_one_way(tmp_path, monkeypatch):
    model = transformers.AutoModel.from_pretrained(folder := save_model(tmp_path / "base"))
    model.encoder.layer[0].output.LayerNorm.bias.data += 30
    model.save_pretrained(folder)
    monkeypatch.setattr(export, "Int8Embedding", lambda table: Int8Embedding(table.flip(1)))
    with pytest.raises(InputError, match=r"by 0.00\d+ on average .* nothing was written"):
        export_model(folder, tmp_path / "onnx", int8=True, texts=TEXTS)
    with pytest.raises(InputError, match="all blank"):
        export_model(folder, tmp_path / "onnx", texts=["", " "])


def test_the_manuals_server_answers_as_predict_does(exported):
    page = (Path(__file__).parents[2] / "docs/classifiers.md").read_text("utf-8")
    (*_, code), found = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    exec(code.replace('"router/', f'"{exported.as_posix()}/'), found)
    (answer,) = load_predictor(exported).predict(["Where is my card?"]).itertuples()
    assert (found["label"], found["rejected"]) == (answer.best_label, answer.rejected)


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        ("", "out.csv", "in.csv"),
        ("id,text\n", "out.csv", "in.csv"),
        ("w1\nw2\n", "out.csv", "text_key"),
        ("w1 w2\nw3\ntext\nw4\n", "out.csv", "text_key"),
        ("text\nw1\n", "out.xlsx", "plain CSV"),
    ],
)
def test_predict_refuses_clearly(exported, tmp_path, capsys, content, out, message):
    (tmp_path / "in.csv").write_text(content)
    assert nawah("predict", exported, tmp_path / "in.csv", "-o", tmp_path / out) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / out).exists()


def test_every_row_and_cell_of_a_table_comes_back(predict, monkeypatch):
    monkeypatch.setattr(serve, "_CHUNK", 2)
    header = ["id", "Text", "prediction", "input_prediction", "id"]
    rows = [
        ["007", " w1 w2 ", "x", "-1.50", "NA"],
        ["008", "", "", "", ""],
        ["", "", "", "", ""],
        header,
        ["1e3", 'ك1, "w3"\nw4', "=1+1", "@a", "1.0"],
    ]
    quoted = [",".join(json.dumps(c, ensure_ascii=False) for c in row) for row in [header, *rows]]
    found = predict("in.csv", "\n".join(quoted).replace('\\"', '""').replace("\\n", "\n"))
    names = ["id", "Text", "input_input_prediction", "input_prediction", "id.1"]
    assert found[0] == [*names, "prediction", "confidence", "rejected", "best_label", "windows"]
    rows[-1][2:4] = ["'=1+1", "'@a"]
    assert [row[:5] for row in found[1:]] == rows
    assert [row[5:] for row in found[2:4]] == [["", "0.0", "True", "", "0"]] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_result_joins_with_its_input_and_opens_in_excel(exported, tmp_path, encoding):
    (tmp_path / "in.csv").write_text("phone,text\n+966501234567,ك1\n-,a;=1+1\n", encoding)
    predict_file(exported, tmp_path / "in.csv", tmp_path / "out.csv")
    header, first, second = (tmp_path / "out.csv").read_text("utf-8").splitlines()
    assert header.startswith("phone," if encoding == "utf-8" else "\ufeffphone,")
    assert first.startswith("+966501234567,ك1,") and second.startswith('"-","a;=1+1",')


def test_the_encoding_is_that_of_the_texts_and_not_of_the_routes(tmp_path):
    routes, texts, out = (tmp_path / f"{name}.csv" for name in ("routes", "texts", "out"))
    routes.write_text("label,text\nفواتير,فاتورتي مرتفعة\nتوصيل,أين الطرد\n", "utf-8")
    texts.write_text("text\nأين الطرد\n", "cp1256")
    options = ["--routes", routes, "--encoding", "windows-1256", "-o", out]
    assert nawah("predict", "pretrained", texts, *options) == 0
    assert read_csv(out)[["text", "best_label"]].to_numpy().tolist() == [["أين الطرد", "توصيل"]]


def test_lines_and_json_keep_their_order_and_fields(predict):
    lines = ["w1, w2", "", "text", " ك3"]
    assert [row[0] for row in predict("in.txt", "\n".join(lines) + "\n")] == ["text", *lines]
    assert [row[0] for row in predict("in.csv", "\n".join(["text", *lines]))] == ["text", *lines]
    found = predict("in.jsonl", '{"q": "w1"}\n{"q": null, "tags": ["ك"]}\n', "--text-key", "q")
    assert [row[:2] for row in found] == [["q", "tags"], ["w1", ""], ["", '["ك"]']]


def test_a_workbook_keeps_its_blank_rows_and_repeated_columns(exported, tmp_path):
    sheet = [["text", "n", "n"], ["w1", "007", 2], ["", "", ""], ["w2", "a", "b"]]
    book = write_xlsx(tmp_path / "in.xlsx", data=sheet)
    assert nawah("predict", exported, book, "-o", tmp_path / "out.csv") == 0
    table = read_csv(tmp_path / "out.csv", dtype=str).fillna("")
    assert table[["text", "n", "n.1"]].to_numpy().tolist() == [["w1", "007", "2"], *sheet[2:]]


def test_predict_destroys_nothing(predict, exported, tmp_path, capsys):
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    out.write_text("mine")
    predict("in.csv", "text\nw1\n")
    assert (tmp_path / "set-aside/out.csv").read_text() == "mine"
    before = out.read_bytes()
    assert nawah("predict", exported, source, "-o", source) == 1
    assert source.read_text() == "text\nw1\n"
    source.write_text("id,text\n1,w1\n2,w2,w3\n")
    assert nawah("predict", exported, source, "-o", out) == 1
    assert "in.csv, line 3" in capsys.readouterr().err
    assert out.read_bytes() == before


def test_a_damaged_or_later_export_is_refused(exported, tmp_path):
    config = shutil.copytree(exported, tmp_path / "copy") / "config.json"
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match="Upgrade Nawah"):
        load_predictor(config.parent)
    (config.parent / "model.onnx").write_bytes(b"cut")
    with pytest.raises(InputError, match="no whole export"):
        load_predictor(config.parent)


def test_a_table_named_txt_is_refused_until_its_column_is_named(
    predict, exported, tmp_path, capsys
):
    content = "Tweet\tClass\n" + "".join(f"{text}\tgold\n" for text in TEXTS[:4])
    (table := tmp_path / "table.txt").write_text(content, "utf-8")
    assert nawah("predict", exported, table, "-o", tmp_path / "out.csv") == 1
    assert "text_key" in capsys.readouterr().err
    rows = predict("table.txt", content, "--text-key", "Tweet")
    assert [row[:2] for row in rows] == [["Tweet", "Class"], *([t, "gold"] for t in TEXTS[:4])]
    assert [row[2:] for row in rows] == [r[1:] for r in predict("in.txt", "\n".join(TEXTS[:4]))]
    assert predict("in.dat", content, "--text-key", "Tweet", "--file-format", "tsv") == rows


def test_two_calls_on_one_output_leave_one_whole_result(router, exported, tmp_path, monkeypatch):
    for count in (30, 40):
        (tmp_path / f"{count}.txt").write_text("\n".join(TEXTS[:count]), "utf-8")
    out, saved = tmp_path / "out.csv", export.SavedModel(str(router[0]))
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(predict_file, exported, tmp_path / f"{n}.txt", out) for n in (30, 40)]
    assert [call.result()[0] for call in calls] == [30, 40] and len(read_csv(out)) in (30, 40)
    # transformers cannot load two models at once in one process.
    monkeypatch.setattr(export, "SavedModel", lambda _: copy.deepcopy(saved))
    with ThreadPoolExecutor(2) as pool:
        both = [
            pool.submit(export_model, router[0], tmp_path / "onnx", texts=TEXTS[:n]) for n in (2, 3)
        ]
    assert load_predictor(tmp_path / "onnx").config["nawah_export"] in [c.result() for c in both]
    np.testing.assert_allclose(run_alone(tmp_path / "onnx", TEXTS), router[1] / 2, atol=1e-3)


def test_an_export_holds_no_folder_of_this_machine(exported):
    files = [path for path in exported.rglob("*") if path.is_file()]
    for folder in (exported.parent, Path(torch.__file__).parent):
        assert len(files) > 2 and not [f for f in files if str(folder).encode() in f.read_bytes()]


def test_lines_above_a_doubtful_header_are_counted(predict, capsys):
    assert len(predict("in.csv", "w1 w2\nw3\n\ntext\nw4\n")) == 2  # With the header
    assert "in.csv, line 5: the 3 lines above" in capsys.readouterr().err
