import numpy as np
import pytest

from nawah_lib import run_pretraining
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.pretrain import PretrainJob
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.folder import load_tokenizer


@pytest.fixture(scope="session")
def raw_bins(tmp_path_factory):
    """The sample as raw uint16 files, and the parameters that name them."""
    folder = tmp_path_factory.mktemp("raw")
    tokenizer_dir = build_tokenizer(TokenizerSettings(run_dir=folder, vocab_size=600)).folder
    tokenizer = load_tokenizer(tokenizer_dir / "tokenizer")
    for language, paths in sample_corpora().items():
        texts = documents(paths, ReadOptions())
        ids = [[1, *tokenizer.encode(text, add_special_tokens=False).ids, 2] for text in texts]
        np.concatenate(ids).astype("<u2").tofile(folder / f"{language}.bin")
    bins = {language: str(folder / f"{language}.bin") for language in ("ar", "en")}
    return {"bins": bins, "tokenizer_dir": str(tokenizer_dir / "tokenizer")}


@pytest.fixture
def tiny(raw_bins, tmp_path):
    """Settings of a run that takes a moment."""
    shape = {"hidden_size": 32, "num_layers": 2, "seq_len": 32, "chunks_per_step": 8}
    length = {"max_steps": 9, "save_steps": 3, "eval_steps": 3, "holdout_chunks": 16}
    return PretrainSettings(
        run_dir=tmp_path / "run", tasks=[], device="cpu", **raw_bins, **shape, **length
    )


@pytest.fixture(scope="session")
def foreign_model(tmp_path_factory):
    """The folder of a small DistilBERT with random weights and a WordPiece tokenizer."""
    from transformers import BertTokenizer, DistilBertConfig, DistilBertForMaskedLM

    from nawah_lib.training.devices import seeded

    folder = tmp_path_factory.mktemp("foreign_model")
    texts = [
        text for paths in sample_corpora().values() for text in documents(paths, ReadOptions())
    ]
    tokenizer = BertTokenizer().train_new_from_iterator(texts, 700)
    tokenizer.save_pretrained(folder)
    shape = {"dim": 48, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
    with seeded(0):
        model = DistilBertForMaskedLM(DistilBertConfig(vocab_size=len(tokenizer), **shape))
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def interrupt(monkeypatch):
    """Fail a run at its sixth step, after a checkpoint at its third."""

    def run(settings, method=None):
        step = PretrainJob.step
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(PretrainJob, "step", lambda job, n: 1 / 0 if n == 5 else step(job, n))
            run_pretraining(settings, method)

    return run


@pytest.fixture
def scoring(tmp_path):
    """The parameters of a task that takes a moment to score, by probes alone."""
    texts = [f"{word} number {n}" for n in range(20) for word in ("river", "market")]
    for split, own in {"train": texts[:20], "test": texts[20:]}.items():
        write_csv(tmp_path / f"toy-{split}.csv", [{"text": one, "label": one[0]} for one in own])
    return {"tasks": tmp_path / "toy-*", "task_options": {"seeds": 1, "epochs": 0}}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Leave out the loss figure, waits for the disk and long timings, which outlast a tiny run."""
    monkeypatch.setattr("nawah_lib.stages.pretrain.results.plot_loss", lambda *_: None)
    monkeypatch.setattr("nawah_lib.stages.pretrain.stage.save_figure", lambda *_: None)
    monkeypatch.setattr("nawah_lib.training.loop._LONGEST_TRIAL", 0.05)
    monkeypatch.setattr("os.fsync", lambda _: None)
