"""Train an ablation's runs one after another, keeping each, so that a stopped study resumes."""

import gc
import json
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nawah_lib.ablation.causal import CausalJob
from nawah_lib.ablation.design import CONTROLS, MEMORIES, Design
from nawah_lib.ablation.jobs import make_job
from nawah_lib.ablation.text import StudyText
from nawah_lib.ablation.timing import step_seconds
from nawah_lib.ngram.model import gate_values, write_memory_model
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.heldout import masked_score
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.files import atomic_folder, remove, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.tokenizer.folder import offsets_with_spaces
from nawah_lib.training.loop import DivergedError, train

_TIMED_STEPS = 30
_LONG_RUN = 10**7  # Tokens; a longer run shows its own progress.
_FEW_NUMBERS = 2**20  # Tables this small can wait for the garbage collector.
_RUN_COLUMNS = ["model", "memory", "seed", "loss", "seconds", "budget", "steps", "tokens"]
_CHUNK_COLUMNS = ["model", "memory", "seed", "budget", "chunk", "tokens", "loss"]


class Ablation:
    """Trains the arms. Each result is kept in `scratch`, and so is a run that is stopped.

    The first seed's full memories show their gates on `sentences`, which maps languages to texts.
    That of `saved_model` is saved to `scratch / "model"`.
    """

    def __init__(
        self,
        design: Design,
        text: StudyText,
        scratch: Path,
        sentences: Mapping[str, str] | None = None,
        saved_model: str = "",
    ) -> None:
        self.design, self.text, self.scratch = design, text, scratch
        self.sentences, self.saved_model = sentences or {}, saved_model
        self._step_tokens = text.base.chunks_per_step * text.base.stream.length

    def run(self) -> dict[str, pd.DataFrame]:
        """Return the tables `ablation`, with a row for each run and budget, `chunks` and `gates`.

        With no held-out text there is nothing to compare, so only the gates' runs are made.
        """
        design, runs, chunks = self.design, [], []
        gates: list[dict[str, Any]] = []
        if len(self.text.held_out):
            seeds, plan = design.seeds, list(self._plan())
        else:
            seeds = design.seeds[:1]
            plan = [(model, design.budgets[0], "full", design.steps) for model in design.models]
        with Progress("Ablation", len(plan) * len(seeds), "results") as progress:
            for seed in seeds:
                data = self.text.data(seed)
                for model, budget, arm, steps in plan:
                    result = self._result(data, model, arm, seed, steps)
                    run = {"model": model, "memory": arm, "seed": seed, "budget": budget}
                    runs.append(
                        result | run | {"steps": steps, "tokens": steps * self._step_tokens}
                    )
                    scores = zip(result["chunk_tokens"], result["chunk_losses"], strict=True)
                    chunks += [[*run.values(), chunk, *score] for chunk, score in enumerate(scores)]
                    gates += result["gates"] if budget == design.budgets[0] else []
                    progress.advance()
        return {
            "ablation": pd.DataFrame(runs, columns=_RUN_COLUMNS),
            "chunks": pd.DataFrame(chunks, columns=_CHUNK_COLUMNS),
            "gates": pd.DataFrame(gates),
        }

    def _plan(self) -> Iterator[tuple[str, str, str, int]]:
        """Yield (model, budget, arm, steps). The full memory's one run serves both budgets."""
        design = self.design
        for model, budget in product(design.models, design.budgets):
            speeds = self._speeds(model) if budget == "time" else {}
            for arm in (*MEMORIES, *(design.arms if budget == "tokens" else ())):
                yield model, budget, arm, round(design.steps * speeds.get(arm, 1))

    def _speeds(self, model: str) -> dict[str, float]:
        """Return how many steps each control takes in the time of one with the full memory."""
        if not (path := self.scratch / f"{model}-speeds.json").exists():
            seed, steps = self.design.seeds[0], self.design.steps
            data, count = self.text.data(seed), min(_TIMED_STEPS, steps)
            self._free_tables()
            jobs = {arm: make_job(self.design, data, model, arm, seed, steps) for arm in MEMORIES}
            seconds = step_seconds(jobs, [(2 * n + 1) * steps // (2 * count) for n in range(count)])
            full = np.array(seconds["full"])
            # A control does part of the full memory's work, so a ratio below 1 is noise.
            speeds = {name: max(1.0, np.median(full / seconds[name])) for name in CONTROLS}
            write_json(path, speeds)
            say(f"The memory adds {speeds['none'] - 1:.0%} to a step of the {model} model.")
        return json.loads(path.read_bytes())

    def _result(self, data: Data, model: str, arm: str, seed: int, steps: int) -> dict[str, Any]:
        name = arm if arm in MEMORIES else fingerprint_value(arm)  # Fit for a file
        path = self.scratch / f"run-{model}-{name}-{seed}-{steps}.json"
        if not path.exists():
            write_json(path, self._train(data, model, arm, seed, steps, path.with_suffix("")))
            remove(path.with_suffix(""))
        return json.loads(path.read_bytes())

    def _train(
        self, data: Data, model: str, arm: str, seed: int, steps: int, checkpoints: Path
    ) -> dict[str, Any]:
        self._free_tables()
        job = make_job(self.design, data, model, arm, seed, steps)
        label = f"{model}, {arm}, seed {seed}"
        result = {"loss": np.nan, "chunk_losses": [], "chunk_tokens": [], "gates": []}
        try:
            # The tables can be large, so they are saved only at a stop and at the end.
            shown = label if steps * self._step_tokens > _LONG_RUN else None
            history = train(job, checkpoints=checkpoints, save_steps=steps, label=shown)
        except DivergedError:
            if arm in MEMORIES:
                raise
            warn(f"The run of {label} diverged; the others continue.")
            return result | {"seconds": np.nan}
        if len(chunks := self.text.held_out):
            if isinstance(job, CausalJob):
                result |= job.score(chunks)
            else:
                result |= masked_score(job.logits, chunks, data.vocabulary, device=job.device)
            say(f"Held-out loss at step {steps:,}: {result['loss']:.3f} ({label})")
        if arm == "full" and seed == self.design.seeds[0]:
            result["gates"] = [{"model": model} | row for row in self._gates(job.model)]
            if model == self.saved_model:
                with atomic_folder(self.scratch / "model") as folder:
                    write_memory_model(job.model, self.text.base.tokenizer, folder)
        return result | {"seconds": round(history.seconds, 4)}

    def _free_tables(self) -> None:
        """Free the last run's tables before the next are made. A collection takes its time."""
        if any(one.total_rows * one.embedding_dim > _FEW_NUMBERS for one in self.design.layouts()):
            gc.collect()

    def _gates(self, model: Any) -> Iterator[dict[str, Any]]:
        bos = self.text.base.vocabulary.specials.bos
        for language, sentence in self.sentences.items():
            encoded = self.text.base.tokenizer.encode(sentence, add_special_tokens=False)
            gates = gate_values(model, torch.tensor([[bos, *encoded.ids]]))[0, 1:].tolist()
            spans = offsets_with_spaces(encoded)
            for place, ((start, end), gate) in enumerate(zip(spans, gates, strict=True)):
                # Taken from the sentence, a token that holds part of a letter shows that letter.
                token = sentence[start:end].replace(" ", "␣")
                yield {"language": language, "position": place, "token": token, "gate": gate}
