"""Four tiny stages with the real ones' names and links, for testing the pipeline in moments.

01 lists a corpus's words, 02 counts them, 04 "trains" on the counts, and 06 stands alone.
"""

import os
from pathlib import Path

from pydantic import Field

from nawah_lib.corpus.options import Corpora, ReadOptions
from nawah_lib.pipeline.project import StageCode
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import expand
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.settings import Location, StageSettings
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.corpus import CorpusSettings


class Words(CorpusSettings, ReadOptions):
    stage = "01_tokenizer"
    operational = frozenset({"workers"})
    located = frozenset({"corpora"})
    corpora: Corpora = {}
    vocab_size: int = 100
    workers: int = 1

    def inputs(self):
        return {"corpus": _paths(self.corpora)}


class Counts(CorpusSettings, ReadOptions):
    stage = "02_bins"
    corpora: Corpora = {}

    def needs(self):
        return ("01_tokenizer",)


class Model(StageSettings):
    stage = "04_pretrain"
    max_steps: int = Field(3, description="Steps to train")
    bench: int = 0
    device: str = "cpu"

    def needs(self):
        return () if self.bench else ("02_bins",)

    def check(self):
        if self.device != "cpu":
            raise InputError(f"There is no device {self.device}.")


class Probe(StageSettings):
    stage = "06_lora_probe"
    model: Location = ""
    label: str = "hello"
    text: str = ""
    fault: str = ""


STAGES = {
    settings.stage: StageCode(settings.__name__, entry, protects, __name__)
    for settings, entry, protects in [
        (Words, "list_words", ""),
        (Counts, "count_words", ""),
        (Model, "train", "a trained model"),
        (Probe, "probe", ""),
    ]
}


def _build(settings, inputs, make, protect="", **functions):
    with open_stage(settings, inputs, protect=protect, functions=functions) as stage:
        if stage.finished:
            return stage.manifest
        with (settings.folder.parent / "built.log").open("a") as log:
            print(settings.stage[:2], file=log)
        outputs = make()
        for name, text in outputs.items():
            (stage.out / name).write_text(text)
        metrics = {"parameters": 1, "steps": 1, "training_seconds": 1.0}
        return stage.finish(metrics | {"headline": {"letters": sum(map(len, outputs.values()))}})


def _words(paths):
    files = [file for path in paths for file in expand(path)]
    return " ".join(Path(file).read_text() for file in files).split() or ["the", "sample"]


def _paths(corpora):
    return [path for paths in corpora.values() for path in paths]


def list_words(settings, order=None):
    settings = settings.with_run_corpus()
    paths = _paths(settings.corpora)
    return _build(
        settings,
        {"corpus": paths},
        lambda: {
            "words.txt": " ".join(sorted(set(_words(paths)), key=order)[: settings.vocab_size])
        },
        order=order,
    )


def count_words(settings):
    settings = settings.with_run_corpus()
    first = read_manifest(settings.folder.parent / "01_tokenizer")
    known = first.folder / "words.txt"
    paths = _paths(settings.corpora or Words(**first.settings).corpora)
    return _build(
        settings,
        {"words": known, "corpus": paths},
        lambda: {"counts.txt": str([_words(paths).count(w) for w in known.read_text().split()])},
    )


def train(settings, loss=None):
    if settings.bench:
        return print(f"Timed {settings.bench} steps.")
    counts = settings.folder.parent / "02_bins" / "counts.txt"
    rows = [
        f"{step},{language},{9 - step / settings.max_steps}\n"
        for step in range(settings.max_steps)
        for language in ("ar", "en")
    ]
    outputs = {"eval.csv": "step,language,loss\n" + "".join(rows)}
    return _build(settings, {"counts": counts}, lambda: outputs, "a trained model", loss=loss)


def probe(settings):
    if settings.fault == "mistake":
        raise InputError("text: too short. Give a longer one.")
    if settings.fault == "bug":
        raise KeyError("a bug")
    if settings.fault == "death":
        os._exit(9)
    return _build(settings, {"model": settings.model}, lambda: {"text.txt": settings.label})
