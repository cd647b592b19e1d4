"""Rule 4: by default, every reader of a text sees the ids of its one normal form."""

import json
from contextlib import contextmanager
from unicodedata import normalize

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import nawah_lib as nawah
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.evaluate import DownstreamSettings, evaluate_encoder
from nawah_lib.evaluate.export import export_model
from nawah_lib.evaluate.serve import predict_file

SIZE, PAD = 331, 3
# As someone typed or pasted it -> its normal form, written out by hand
TEXTS = {
    "كَتَبَ الطَّالِبُ الدَّرْسَ": "كتب الطالب الدرس",
    "الكتـــاب هٰذا جديـد": "الكتاب هذا جديد",
    "ﻛﺘﺐ ﻻ ﷲ": "كتب لا الله",
    "\u200fنعم\u200e، \u202bلا\u202c شيء": "نعم، لا شيء",
    "في\u00a0البيت\u2009الآن": "في البيت الآن",
    normalize("NFD", "أين آثار مؤتمر café"): "أين آثار مؤتمر café",
    "إلى الى على علي ١٢٣": "إلى الى على علي ١٢٣",
    "the ﬁrst  ＣＡＴ², It's 👩\u200d🔬": "the first  CAT2, It's 👩\u200d🔬",
    "\u200f the cat sat\u00a0\r\n": "the cat sat",
    "ساـ\u0654ل": "سأل",
    "a <mask> is\ttext\n</s> too": "a <mask> is\ttext\n</s> too",
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run's folder, with a tokenizer and a corpus of the texts."""
    folder = tmp_path_factory.mktemp("normal_form")
    numbered = [f"{text} {n}" for n in range(20) for text in TEXTS]
    corpus = write_rows(folder / "corpus.jsonl", [{"text": one} for one in [*TEXTS, *numbered]])
    values = {"corpora": {"ar": corpus}, "vocab_size": SIZE}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda *_, **__: None)  # Drawing takes most of the time.
        nawah.build_tokenizer(nawah.TokenizerSettings(run_dir=folder, **values))
        yield folder


@pytest.fixture(scope="module")
def expected(run):
    """The ids of the normal forms, from the merges alone: no normaliser has a hand in them."""
    tokenizer = Tokenizer.from_file(str(run / "01_tokenizer/tokenizer/tokenizer.json"))
    tokenizer.normalizer, tokenizer.encode_special_tokens = None, True
    return [tuple(tokenizer.encode(f" {text}").ids) for text in TEXTS.values()]


@pytest.fixture(scope="module")
def pretraining(run):
    nawah.build_bins(nawah.BinsSettings(run_dir=run, workers=1))
    shape = {"hidden_size": 32, "num_layers": 1, "seq_len": 64, "chunks_per_step": 2}
    length = {"max_steps": 1, "holdout_chunks": 2}
    return nawah.PretrainSettings(run_dir=run, tasks=[], device="cpu", **shape, **length)


@pytest.fixture(scope="module")
def model(pretraining):
    return nawah.run_pretraining(pretraining).folder / "model"


@contextmanager
def ids_read():
    """Collect the rows of ids, less padding, that any torch model looks up inside the block."""
    rows = set()

    def record(module, inputs):
        if getattr(module, "num_embeddings", 0) == SIZE:
            rows.update(tuple(one for one in row if one != PAD) for row in inputs[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield rows


@pytest.fixture(scope="module")
def fine_tuned(run, model):
    """A saved classifier, and the ids that the model read on the way to it."""
    (task := run / "task").mkdir()
    for split, endings in [("train", ["", " a", " b"]), ("test", [" c"])]:
        texts = [text + ending for ending in endings for text in TEXTS]
        rows = [{"text": text, "label": "xy"[n % 2]} for n, text in enumerate(texts)]
        write_rows(task / f"task-{split}.jsonl", rows)
    settings = DownstreamSettings(methods=["finetune"], seeds=1, epochs=1, noise=0)
    with ids_read() as rows:
        evaluate_encoder(model, sorted(task.iterdir()), settings, save_to=run / "classifier")
    return next((run / "classifier").rglob("config.json")).parent, rows


@pytest.fixture(scope="module")
def exported(run, fine_tuned):
    pytest.importorskip("onnxruntime")
    export_model(fine_tuned[0], run / "export", texts=["a short text", "and a longer one than it"])
    return run / "export"


@pytest.mark.parametrize("encoder", ["auto", "tokenizers"])
def test_the_bins(run, expected, encoder, tmp_path, capsys):
    (tmp_path / "01_tokenizer").symlink_to(run / "01_tokenizer")
    corpora = {"ar": run / "corpus.jsonl"}
    settings = nawah.BinsSettings(run_dir=tmp_path, corpora=corpora, encoder=encoder, workers=1)
    tokens = open_tokens(nawah.build_bins(settings).folder / "ar")
    assert ("with gigatoken" in capsys.readouterr().out) == (encoder == "auto")
    ids = np.concatenate(expected)
    assert tokens.read(0, len(ids)).tolist() == ids.tolist()


def test_the_data_of_pretraining(pretraining, expected):
    stream, ids = nawah.load_data(pretraining).stream, np.concatenate(expected)
    chunks = stream.read(np.arange(len(ids) // pretraining.seq_len + 1))
    assert chunks.ravel()[: len(ids)].tolist() == ids.tolist()


def test_fine_tuning(fine_tuned, expected):
    assert set(expected) <= fine_tuned[1]


def test_stock_transformers(run, model, fine_tuned, expected):
    # A masked model reads "<mask>" as its mask unless told not to; a classifier never does.
    loaded = [
        AutoTokenizer.from_pretrained(run / "01_tokenizer/tokenizer", split_special_tokens=True),
        AutoTokenizer.from_pretrained(model, split_special_tokens=True),
        AutoTokenizer.from_pretrained(fine_tuned[0]),
    ]
    for tokenizer in loaded:
        assert list(map(tuple, tokenizer(list(TEXTS)).input_ids)) == expected


def test_predict(fine_tuned, expected, tmp_path):
    texts = write_rows(tmp_path / "new.jsonl", [{"text": text} for text in TEXTS])
    with ids_read() as rows:
        predict_file(fine_tuned[0], texts, tmp_path / "out.csv")
    assert set(expected) <= rows


def test_the_export_alone_and_in_predict(exported, expected, tmp_path, monkeypatch):
    from onnxruntime import InferenceSession

    tokenizer = Tokenizer.from_file(str(exported / "tokenizer.json"))
    assert [tuple(tokenizer.encode(text).ids) for text in TEXTS] == expected

    rows, real = set(), InferenceSession.run

    def record(session, outputs, feed):
        rows.update(tuple(row[row != PAD].tolist()) for row in feed["input_ids"])
        return real(session, outputs, feed)

    monkeypatch.setattr(InferenceSession, "run", record)
    texts = write_rows(tmp_path / "new.jsonl", [{"text": text} for text in TEXTS])
    predict_file(exported, texts, tmp_path / "out.csv")
    assert rows == set(expected)
