"""Arms that differ in their tokenizer: build each one's bins, and score all in bits per byte.

Their chunks are not the same, so whole documents are held out, and kept out of every arm's bins.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from nawah_lib.experiments.arms import Arm, folder_stem, naming
from nawah_lib.pipeline.plan import Step, build_upstream, check_plan, make_plan
from nawah_lib.pipeline.study import Run
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.stages.pretrain.results import PretrainResult
from nawah_lib.stages.tokenizer.text import read_text
from nawah_lib.tokenizer.folder import load_tokenizer, special_ids
from nawah_lib.tokenizer.sampling import measurable

Texts = Mapping[str, Sequence[str]]
"""Each language's held-out documents."""


def build(steps: Sequence[Step], arms: Sequence[Arm], parent: Path) -> tuple[list[Arm], Texts]:
    """Build the arms' tokenizers and bins from a plan's 01 and 02, in folders under `parent`.

    Returns the arms, which now read those, and the documents that they are judged on.
    """
    for name in ("bins", "tokenizer_dir", "init_from"):
        if any(getattr(arm.settings, name) for arm in arms):
            raise InputError(
                f"Parameter {name} is set, but arms that differ in their tokenizer have to make "
                "their own bins and models. Leave it out."
            )
    shared: list[Any] = [step.settings for step in steps[:2]]
    first, second = (one.with_run_corpus() for one in shared)
    own = {}
    for arm in arms:
        with naming(arm.name):
            own[arm.name] = first.replace(**arm.tokenizer)
            own[arm.name].check()
    held_out = read_text(first).held_out.items()  # Which 01 does not learn from either
    texts = {language: measurable(own, first.holdout_words) for language, own in held_out}
    second = second.replace(
        exclude=[*second.exclude, _write(texts, parent)],
        exclude_encoding=second.exclude_encoding if second.exclude else "auto",
    )
    varied = dict.fromkeys(name for arm in arms for name in arm.tokenizer)
    built = [_build_one(arm, own[arm.name], second, [*varied], parent) for arm in arms]
    return built, _normalised(texts, built)


def _write(texts: Texts, parent: Path) -> Path:
    """Write the documents for 02's `exclude`, in ASCII so that any encoding of it reads them."""
    lines = [json.dumps({"text": text}) + "\n" for own in texts.values() for text in own]
    if not (path := parent / f"held-out-{fingerprint_value(lines)[:8]}.jsonl").exists():
        with atomic_path(path) as partial:
            partial.write_text("".join(lines), encoding="ascii")
    return path


def _build_one(arm: Arm, first: Any, second: Any, varied: Sequence[str], parent: Path) -> Arm:
    """Build a tokenizer and its bins in a folder that arms with the same settings share."""
    label = folder_stem(",".join(f"{name}={getattr(first, name)}" for name in varied))
    home = parent / f"{label}-{fingerprint_value([first.deciding(), second.deciding()])[:8]}"
    plan = make_plan([one.replace(run_dir=home) for one in (first, second, arm.settings)])
    with naming(arm.name):
        check_plan(plan[:-1])
        build_upstream(plan)
    reader: Any = plan[-1].settings
    return arm.with_settings(bins=reader.named_bins(), tokenizer_dir=reader.tokenizer_folder)


def _normalised(texts: Texts, arms: Sequence[Arm]) -> Texts:
    """Drop what any arm's tokenizer drops, such as vowel marks, so that all guess the same text."""
    for folder in sorted({arm.settings.tokenizer_folder for arm in arms}):
        if normalizer := load_tokenizer(folder).normalizer:
            texts = {
                # SentencePiece's normaliser writes a space as ▁.
                language: [normalizer.normalize_str(one).replace("▁", " ").strip() for one in own]
                for language, own in texts.items()
            }
    return texts


def with_bits(runs: Sequence[Run], arms: Sequence[Arm], texts: Texts) -> tuple[list[Run], str]:
    """Return the runs with their bits per byte, and what these show or why there are none."""
    by_name = {arm.name: arm for arm in arms}
    runs = [replace(run, bits=_score(run, by_name[run.arm], texts)) for run in runs]
    if any(run.result and run.bits is None for run in runs):
        return runs, (
            "Bits per byte are not measured: they need a trained masked head, and for a model of "
            "your own its function. Pass that to nawah_lib.sweep in Python, or name tasks."
        )
    return runs, (
        "Bits per byte are at whole hidden words, in documents that no arm trained on. A word's "
        "tokens are guessed all at once, which is harder where it has more of them, and in as many "
        "tokens a larger vocabulary reads more text."
    )


def _score(run: Run, arm: Arm, texts: Texts) -> pd.DataFrame | None:
    """Return each document's `bits` and `bytes`; None if the run has no masked model to ask."""
    from nawah_lib.pretrain.bits import predictor, word_score
    from nawah_lib.training.devices import choose_device

    result, settings = run.result, arm.settings
    if not (result and result.metrics["tokens"] and (arm.method or result.metrics["stock"])):
        return None
    if "encoder" in result.functions:
        return None
    saved = {name: one for name, one in result.outputs.items() if name.endswith(".safetensors")}
    if not (path := run.folder / f"bits-{fingerprint_value([saved, texts])[:8]}.csv").exists():
        say(f"Bits per byte of {run.arm}, seed {run.seed}")
        model = PretrainResult(result, settings, arm.method).model()
        predict = predictor(model.to(choose_device(settings.device)))
        folder = settings.tokenizer_folder
        reading, tables = (load_tokenizer(folder), special_ids(folder)), []
        for language, own in texts.items():
            scores = word_score(predict, *reading, own, settings.seq_len)
            columns = {"bits": scores["text_bits"], "bytes": scores["text_bytes"]}
            tables.append(pd.DataFrame({"language": language, **columns}))
        write_csv(path, pd.concat(tables))
    return read_csv(path, dtype={"language": str})
