"""A tiny project on which the rules' contracts run every stage and command."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import nawah_lib
from nawah_lib import cli
from nawah_lib.corpus.sample import sample_corpora

HOME = "jane doe"  # A folder outside the project, which holds all that the user brings
PRIVATE = "Zanzibarqux"  # A word in each of the user's texts
RUN = Path("outputs/run")
CLASSIFIER = Path("made/classifier/tickets-und")
_MODEL = {"hidden_size": 16, "num_layers": 1, "seq_len": 16, "chunks_per_step": 4}
_MODEL |= {"max_steps": 2, "holdout_chunks": 4}
_SCORING = {"seeds": 1, "epochs": 1, "max_length": 16}
_MEMORY = {"heads_per_order": 1, "table_rows": 64, "embedding_dim": 2, "survey_tokens": 1000}
_LORA = {"steps": 2, "seq_len": 32, "holdout_tokens": 32, "new_tokens": 2, "rank": 2}
STAGES = {
    "01_tokenizer": ("TokenizerSettings", "build_tokenizer", {"vocab_size": 320}),
    "02_bins": ("BinsSettings", "build_bins", {"workers": 1}),
    "03_split": ("SplitSettings", "split_bins", {"num_splits": 2}),
    "04_pretrain": ("PretrainSettings", "run_pretraining", _MODEL | {"task_options": _SCORING}),
    "05_ngram": ("NGramSettings", "run_ablation", _MODEL | _MEMORY | {"seeds": 1}),
    "06_lora_probe": ("ProbeSettings", "run_lora_probe", _LORA),
    "07_tables": (
        "TablesSettings",
        "build_tables",
        {"vocab_sizes": [300], "alphas": [0.0, 1.0], "morfessor_types": 100, "workers": 1},
    ),
}
TRAINED = ("04_pretrain", "05_ngram", "06_lora_probe")


def home():
    return Path.cwd().parent / HOME


def settings(stage, **changes):
    """Return a stage's settings in the current project."""
    kind, _, values = STAGES[stage]
    files = {
        "01_tokenizer": {"corpora": {code: home() / f"{code}.jsonl" for code in ("ar", "en")}},
        "04_pretrain": {"tasks": [home() / "tickets.csv"]},
        "06_lora_probe": {"model": home() / "tiny.gguf", "train_data": [home() / "chats.jsonl"]},
    }
    return getattr(nawah_lib, kind)(run_dir=RUN, **values | files.get(stage, {}) | changes)


def build(stage, **changes):
    return getattr(nawah_lib, STAGES[stage][1])(settings(stage, **changes))


def commands():
    """Return each command that writes: its arguments, and its output."""
    tasks, run = home() / "tickets.csv", str(RUN)
    model, bins = home() / "encoder", f"{run}/02_bins/en"
    scoring = ["evaluate", model, "--tasks", tasks, "--seeds", 1, "--epochs", 1]
    texts = ["--text", f"en={home() / 'en.jsonl'}"]
    lines = {
        "evaluate": ([*scoring, "--methods", "probe", "--out"], "made/scores"),
        "save": ([*scoring, "--out", "made/its-scores", "--save"], "made/classifier"),
        "export": (["export", CLASSIFIER, "-o"], "made/onnx"),
        "predict": (["predict", CLASSIFIER, tasks, "-o"], "made/labelled.csv"),
        "tokenizers": (["tokenizers", model, *texts, "-o"], "made/tokenizers"),
        "report": (["report", run, "-o"], "made/report.html"),
    }
    lines = {name: ([*line, out], Path(out)) for name, (line, out) in lines.items()}
    split = ["split", "--input-prefix", bins, "--output-dir", "made/shards", "--num-splits", 1]
    merge = ["merge", bins, "--output-prefix", "made/merged/en"]
    return lines | {
        "save": (lines["save"][0], CLASSIFIER),
        "split": (split, Path("made/shards/split_000.idx")),
        "merge": (merge, Path("made/merged/en.idx")),
    }


FOLDER_COMMANDS = ("evaluate", "save", "export", "tokenizers")
FILE_COMMANDS = ("predict", "report", "split", "merge")


def contents(folder):
    """Return the bytes of each file that a user sees; locks and records are hidden."""
    names = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {str(n): (folder / n).read_bytes() for n in names if "/." not in f"/{n.as_posix()}"}


def write_tiny_model(path, texts):
    from nawah_lib.onebit import standin

    shape = standin.Shape("qwen3", 1, 256, 256, 4, 2, 32, 300, True)
    standin.write_random_model(path, shape, standin.learn_merges(texts, 270), seed=0)


def _write_users_files():
    home().mkdir()
    write_tiny_model(home() / "tiny.gguf", ["The model of the user's own choice"] * 9)
    for code, (sample,) in sample_corpora().items():
        texts = [json.loads(line)["text"] for line in Path(sample).read_bytes().splitlines()[:60]]
        lines = (json.dumps({"text": f"{PRIVATE} {text} {PRIVATE}"}) for text in texts)
        (home() / f"{code}.jsonl").write_text("\n".join(lines))
    topics = ("refund", "delivery")
    rows = [f"{PRIVATE} ticket {n} on a {topics[n % 2]},{topics[n % 5 % 2]}" for n in range(60)]
    (home() / "tickets.csv").write_text("\n".join(["text,label", *rows]))
    chats = ({"prompt": f"{PRIVATE} {n}?", "response": f"{PRIVATE}."} for n in range(30))
    (home() / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The folder that holds the user's files and a project in which everything has run once."""
    root = tmp_path_factory.mktemp("rules")
    for name in ("notebooks", "params"):
        (root / "project" / name).mkdir(parents=True)
    with chdir(root / "project"):
        _write_users_files()
        for stage in STAGES:
            build(stage)
        shutil.copytree(RUN / "04_pretrain/model", home() / "encoder")
        for arguments, _ in commands().values():
            assert cli.main(list(map(str, arguments))) == 0
    return root


@pytest.fixture
def project(finished, tmp_path, monkeypatch, no_drawing):
    """A copy of that folder, whose project is the current one."""
    shutil.copytree(finished, tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy/project")
