"""Whatever files a user plants or edits, no stage or command that writes loses one."""

import errno
import os
import random
import shlex
import shutil
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path

import pytest
import yaml

from nawah_lib import cli
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.pipeline.executed import run_status, write_executed
from nawah_lib.pipeline.project import entry_function

RUN, MODEL = "outputs/tiny", "stand-in.gguf"
SCORING = "{seeds: 1, epochs: 1, max_length: 8, learning_rates: [0.001]}"
TINY = {
    "01_tokenizer": {"vocab_size": 300, "corpora": {"en": "en.jsonl"}},
    "02_bins": {"workers": 1, "encoder": "tokenizers"},
    "03_split": {"num_splits": 3},
    "04_pretrain": {"seq_len": 16, "chunks_per_step": 2, "max_steps": 2, "save_steps": 1}
    | {"hidden_size": 32, "num_layers": 1, "holdout_chunks": 4, "tasks": []},
    "05_ngram": {"table_rows": 64, "embedding_dim": 2, "max_steps": 2, "seeds": 1, "seq_len": 16}
    | {"models": ["masked"], "budgets": ["tokens"], "hidden_size": 32, "num_layers": 1},
    "06_lora_probe": {"steps": 1, "seq_len": 16, "holdout_tokens": 32, "new_tokens": 1}
    | {
        "train_data": ["en.jsonl"],
        "micro_batch": 1,
        "model": MODEL,
        "target": "blk.0.attn_k.weight",
    },
    "07_tables": {"vocab_sizes": [280], "alphas": [0.0], "workers": 1, "gold": {}}
    | {"segmentation": "lexicon.tsv"},
}
# The folder that it writes, its command, what makes another result, and what forces it
WRITERS = {
    "01": (f"{RUN}/01_tokenizer", "run 01 --profile tiny", "-p vocab_size 290", "--force"),
    "02": (f"{RUN}/02_bins", "run 02 --profile tiny", "-p max_tokens 2000", "--force"),
    "03": (f"{RUN}/03_split", "run 03 --profile tiny", "-p num_splits 2", "--force"),
    "04": (f"{RUN}/04_pretrain", "run 04 --profile tiny", "-p seed 2", "--force"),
    "05": (f"{RUN}/05_ngram", "run 05 --profile tiny", "-p seed 2", "--force"),
    "06": (f"{RUN}/06_lora_probe", "run 06 --profile tiny", "-p seed 2", "--force"),
    "07": (f"{RUN}/07_tables", "run 07 --profile tiny", "-p vocab_sizes [270]", "--force"),
    "bench": ("out", "pretrain --profile tiny --run-dir out --bench 1", "--seed 2", "--force"),
    "split": (
        "out",
        f"split --input-prefix {RUN}/02_bins/en --output-dir out --num-splits 3",
        "--num-splits 2",
        "",
    ),
    "merge": ("out", f"merge --output-prefix out/all {RUN}/02_bins/en", f"{RUN}/02_bins/en", ""),
    "tables": ("out", "tables --profile tiny --prefix out/one", "--prefix out/two", "--force"),
    "adapter": ("out", f"adapter {MODEL} out/adapter.gguf attn_k", "--rank 2", "--force"),
    "finetune": (
        "out",
        f"finetune {MODEL} en.jsonl --run-dir out --steps 1 --seq-len 16 "
        "--holdout-tokens 32 --new-tokens 1",
        "--seed 2",
        "--force",
    ),
    "evaluate": (
        "out",
        f"evaluate {RUN}/04_pretrain/model --tasks task.jsonl --out out --save out/saved "
        "--seeds 1 --epochs 1 --max-length 8 --learning-rates 0.001",
        "--seed 2",
        "",
    ),
    "sweep": (
        f"{RUN}/sweep",
        "sweep 04 --profile tiny --vary max_steps [1,2] --seeds 1",
        "-p seq_len 8",
        "--force",
    ),
    "compare": (
        "out",
        "compare --profile tiny --run-dir out -p segmentation lexicon.tsv -p tasks task.jsonl "
        f"-p task_options '{SCORING}'",
        "",
        "--force",
    ),
    "report": ("out", f"report {RUN} -o out/report.html", "--no-notebooks", ""),
    "init": ("out", "init out", "", ""),
}
# Names that a pattern might take for ours
PLANTED = ["notes.txt", "model.onnx", ".git/HEAD", "results_2024.json", "mycorpus_000.bin"]


def execute(settings):
    """Stand in for a kernel."""
    entry_function(settings.stage)(settings)
    write_executed(
        settings.folder,
        "finished",
        {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5},
    )


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A project with a tiny profile, a run up to 04, a task and a 1-bit model."""
    from nawah_lib.onebit import standin

    root = tmp_path_factory.mktemp("template")
    for folder in ("notebooks", "params/tiny"):
        (root / folder).mkdir(parents=True)
    for stage, values in TINY.items():
        (root / f"params/tiny/{stage}.yaml").write_text(yaml.safe_dump(values))
    lines = Path(sample_corpora()["en"][0]).read_text().splitlines(keepends=True)
    (root / "en.jsonl").write_text("".join(lines[:: len(lines) // 60]))
    (root / "lexicon.tsv").write_text("working\twork ing\n")
    rows = [f'{{"text": "word {n} {n % 2}", "label": "{"ab"[n % 2]}"}}\n' for n in range(30)]
    (root / "task.jsonl").write_text("".join(rows))
    shape = standin.Shape("qwen3", 1, 128, 128, 2, 1, 64, 384, tied=True)
    standin.write_random_model(root / MODEL, shape, [("t", "h")], seed=0)
    with pytest.MonkeyPatch.context() as patch, chdir(root):
        patch.delenv("NAWAH_ROOT", raising=False)
        assert cli.main(["pretrain", "--profile", "tiny"]) == 0
    return root


@contextmanager
def full_at_the_end(command):
    """Let the disk fill up when all the work is done, and is about to be published."""

    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    last_write = "runs.file_sets.write_json"
    if command.startswith(("run", "tables", "finetune", "sweep", "compare")):
        last_write = "runs.manifest.write_json"
    elif "--bench" in command:
        last_write = "runs.files.replace"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"nawah_lib.{last_write}", write)
        yield


def visible(folder):
    """Return the files under a folder, but for what is hidden or has been set aside."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part.startswith((".", "set-aside")) for part in path.parts)
    )


class User:
    """Plants and edits files at random, and remembers them."""

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.planted, self.edited = {}, {}

    def plant(self, folders):
        for folder in folders:
            path = folder / self.rng.choice(PLANTED)
            if path.exists():
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            self.planted[path] = self.rng.randbytes(16).hex().encode()
            path.write_bytes(self.planted[path])

    def meddle(self):
        mine = set(self.planted.values())  # By content: some have moved with their checkpoint.
        ours = [path for path in visible(self.folder) if path.read_bytes() not in mine]
        self.plant(sorted({path.parent for path in ours}))
        ours = [path for path in ours if path.name != "manifest.json"]
        for path in self.rng.sample(ours, min(3, len(ours))):
            before = path.read_bytes()
            self.edited.pop(before, None)
            path.write_bytes(after := before + b"\n" + self.rng.randbytes(8).hex().encode())
            self.edited[after] = path

    def check(self, after):
        kept = {path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        files = self.edited | {content: path for path, content in self.planted.items()}
        assert not [path for content, path in files.items() if content not in kept], after
        # A checkpoint that holds one of them is set aside whole. No other file may move.
        assert not [p for p in self.planted if not p.exists() and "step-" not in str(p)], after


@pytest.mark.parametrize("writer", WRITERS)
def test_no_file_of_the_users_is_lost(template, tmp_path, monkeypatch, capsys, full_disk, writer):
    place, command, other, force = WRITERS[writer]
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project"))
    monkeypatch.delenv("NAWAH_ROOT", raising=False)
    monkeypatch.setattr("nawah_lib.pipeline.kernel.execute", execute)
    # Drawing takes most of the time, and other tests look at what is drawn.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, to, **__: to.write(b"PNG"))
    monkeypatch.setattr("nawah_lib.pipeline.runner.write_report", lambda runs: runs[0])
    rng = random.Random(f"{writer} {os.environ.get('NAWAH_TEST_SEED', '')}")
    user = User(folder := Path(place), rng)

    def run(*options, disk=None):
        with disk or nullcontext():
            status = cli.main(shlex.split(" ".join([command, *options])))
        said = "".join(capsys.readouterr())
        user.check(said)
        return status, said

    # A first run meets folders of the names that it writes.
    shutil.rmtree(folder, ignore_errors=True)
    user.plant([folder, *(folder / name for name in ("tokenizer", "tokenizers", "model"))])
    status, said = run()
    assert status == 0, said

    result = {path: path.read_bytes() for path in visible(folder)}
    for disk in (full_disk(200), full_at_the_end(command)) if other else ():
        status, said = run(other, force, disk=disk)
        assert status == 1 and "Free some space" in said, said
        assert [path for path, content in result.items() if path.read_bytes() != content] == []

    for options in [*rng.sample([(), (other,)], 2), (force,)]:
        user.meddle()
        status, said = run(*options)
        # A costly result, or a damaged checkpoint, is refused without force.
        assert status == 0 or (force not in options and "force" in said), said
    for stage in run_status(Path(RUN).absolute()):
        assert stage.state == "done" or stage.folder != folder.absolute(), stage.reasons
