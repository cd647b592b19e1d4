"""The ablation's runs: each model with no memory, a one-row table and the full memory."""

import gc
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nawah_lib.ngram.model import gate_values, save_memory_model
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.heldout import masked_score
from nawah_lib.pretrain.job import MaskedJob
from nawah_lib.pretrain.memory import MemoryJob, memory_config
from nawah_lib.pretrain.recipes import FAST
from nawah_lib.runs.files import write_json
from nawah_lib.runs.progress import Progress, say
from nawah_lib.studies.ablation.causal import CAUSAL, CausalJob
from nawah_lib.studies.ablation.conclusion import CONTROLS, MEMORIES
from nawah_lib.studies.ablation.settings import NGramSettings
from nawah_lib.studies.ablation.text import StudyText
from nawah_lib.tokenizer.folder import load_tokenizer
from nawah_lib.training.devices import wait_for
from nawah_lib.training.job import Job
from nawah_lib.training.loop import train
from nawah_lib.training.stepper import Stepper

_TIMED_STEPS = 30


def make_job(
    settings: NGramSettings, data: Data, model: str, memory: str, seed: int, steps: int
) -> MaskedJob | CausalJob:
    """Return one arm's job. A seed gives all arms the same backbone, order of text and masks."""
    one, scale = settings.pretraining(seed), settings.rate_scale_of(memory)
    recipe = CAUSAL if model == "causal" else FAST
    muon_rate = recipe.muon_rate and scale * recipe.muon_rate
    recipe = replace(recipe, rate=scale * recipe.rate, muon_rate=muon_rate)
    config = None if memory == "none" else replace(memory_config(one), one_row=memory == "one_row")
    if model == "causal":
        return CausalJob(one, data, steps, recipe, config)
    if config:
        return MemoryJob(one, data, steps, recipe, config)
    return MaskedJob(one, data, steps, recipe)


def step_seconds(jobs: dict[str, Job], steps: list[int]) -> dict[str, list[float]]:
    """Time `steps` of each job, in turns, so that a busy machine slows all of them alike.

    The jobs first take the last and the first of these steps untimed, which compiles what they
    need. They are left partly trained.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    with ExitStack() as stack:
        steppers = {name: stack.enter_context(Stepper(job)) for name, job in jobs.items()}
        for step in [steps[-1], steps[0], *steps]:
            for name, stepper in steppers.items():
                stepper.job.model.train()
                started = time.perf_counter()
                stepper.run(step)
                wait_for(stepper.job.device)
                seconds[name].append(time.perf_counter() - started)
    return {name: times[2:] for name, times in seconds.items()}


class Ablation:
    """Trains the arms. Each result is kept in `scratch`, so a killed study loses one run."""

    def __init__(
        self, settings: NGramSettings, text: StudyText, scratch: Path, saved_model: str = ""
    ) -> None:
        """The first seed's `saved_model` with the full memory is saved to `scratch / "model"`."""
        self.settings, self.text, self.scratch = settings, text, scratch
        self.saved_model = saved_model
        assert text.base.tokenizer_dir
        self.tokenizer = load_tokenizer(text.base.tokenizer_dir)

    def run(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return a row for each arm, seed and budget, and the first seed's gates."""
        settings, rows = self.settings, []
        gates: list[dict[str, Any]] = []
        plan = [arm for model in settings.models for arm in self._arms(model)]
        with Progress("Ablation", len(plan) * len(settings.seed_list), "results") as progress:
            for seed in settings.seed_list:
                data = self.text.data(seed)
                for model, memory, budget, steps in plan:
                    path = self.scratch / f"{model}-{memory}-{seed}-{steps}.json"
                    if not path.exists():
                        write_json(path, self._train(data, model, memory, seed, steps))
                    result = json.loads(path.read_text(encoding="utf-8"))
                    gates += result.pop("gates") if budget == settings.budgets[0] else []
                    rows.append(
                        {"model": model, "memory": memory, "seed": seed}
                        | {name: result[name] for name in ("loss", "seconds")}
                        | {"budget": budget, "steps": steps}
                        | {"tokens": steps * settings.chunks_per_step * settings.seq_len}
                    )
                    progress.advance(note=f"{model}, {memory}: loss {result['loss']:.3f}")
        return pd.DataFrame(rows), pd.DataFrame(gates)

    def _arms(self, model: str) -> Iterator[tuple[str, str, str, int]]:
        """Yield (model, memory, budget, steps). The full memory's one run serves both budgets."""
        settings, speeds = self.settings, self._speeds(model)
        for budget in settings.budgets:
            for memory in MEMORIES:
                more = speeds[memory] if budget == "time" and memory in CONTROLS else 1
                yield model, memory, budget, round(settings.max_steps * more)

    def _speeds(self, model: str) -> dict[str, float]:
        """Return how many steps each control takes in the time of one with the full memory."""
        settings, path = self.settings, self.scratch / f"{model}-speeds.json"
        if not path.exists():
            seed, steps = settings.seed_list[0], settings.max_steps
            data = self.text.data(seed)
            gc.collect()
            jobs: dict[str, Job] = {
                memory: make_job(settings, data, model, memory, seed, steps) for memory in MEMORIES
            }
            count = min(_TIMED_STEPS, steps)
            seconds = step_seconds(jobs, [(2 * n + 1) * steps // (2 * count) for n in range(count)])
            full = np.array(seconds["full"])
            # A control does part of the full memory's work, so a ratio below 1 is noise.
            speeds = {name: max(1.0, np.median(full / seconds[name])) for name in CONTROLS}
            write_json(path, speeds)
            say(f"The memory adds {speeds['none'] - 1:.0%} to a step of the {model} model.")
        return json.loads(path.read_text(encoding="utf-8"))

    def _train(self, data: Data, model: str, memory: str, seed: int, steps: int) -> dict[str, Any]:
        gc.collect()  # The last run's tables, before this one's are made
        job = make_job(self.settings, data, model, memory, seed, steps)
        long = steps * self.settings.chunks_per_step * self.settings.seq_len > 10**7
        history = train(job, label=f"{model}, {memory}, seed {seed}" if long else None)
        if isinstance(job, CausalJob):
            loss = job.score(self.text.held_out)
        else:
            loss = masked_score(job.logits, self.text.held_out, data.vocabulary)["loss"]
        gates = []
        if memory == "full" and seed == self.settings.seed_list[0]:
            gates = [{"model": model} | row for row in self._gates(job.model)]
            if model == self.saved_model:
                save_memory_model(job.model, self.tokenizer, self.scratch / "model")
        return {"loss": loss, "seconds": round(history.seconds, 4), "gates": gates}

    def _gates(self, model: Any) -> Iterator[dict[str, Any]]:
        bos = self.text.base.vocabulary.specials.bos
        for language, sentence in self.settings.shown_sentences.items():
            encoded = self.tokenizer.encode(sentence, add_special_tokens=False)
            gates = gate_values(model, torch.tensor([[bos, *encoded.ids]]))[0, 1:].tolist()
            for place, ((start, end), gate) in enumerate(zip(encoded.offsets, gates, strict=True)):
                # Cut from the sentence, a token that holds part of a letter shows that letter.
                token = sentence[start:end].replace(" ", "␣")
                yield {"language": language, "position": place, "token": token, "gate": gate}
