"""Train an ablation's runs one after another, keeping each, so that a stopped study resumes."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
from nawah_lib.pretrain.heldout import masked_score
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.files import atomic_folder, remove, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.tokenizer.folder import offsets_with_spaces
from nawah_lib.training.loop import DivergedError, train

_TIMED_STEPS = 30
_LONG_RUN = 10**7  # Tokens; a longer run shows its own progress.
_FEW_BYTES = 2**27  # So much of earlier runs' tables can wait for the garbage collector.
_RUN_COLUMNS = ["model", "memory", "seed", "loss", "seconds", "budget", "steps", "tokens"]
_CHUNK_COLUMNS = ["model", "memory", "seed", "budget", "chunk", "tokens", "loss"]


@dataclass
class Ablation:
    """Trains the arms. Each result is kept in `scratch`, and so is a run that is stopped.

    The first seed's full memories show their gates on `sentences`, which maps languages to texts.
    That of `saved_model` is saved to `scratch / "model"`.
    """

    design: Design
    text: StudyText
    scratch: Path
    sentences: Mapping[str, str] = field(default_factory=dict)
    _uncollected: int = field(default=0, init=False)  # Bytes of tables

    @property
    def saved_model(self) -> str:
        return "causal" if "causal" in self.design.models else "masked"

    def run(self) -> dict[str, pd.DataFrame]:
        """Return the tables `ablation`, with a row for each run and budget, `chunks` and `gates`.

        With no held-out text there is nothing to compare, so only the gates' runs are made.
        """
        design, runs, chunks = self.design, [], []
        gates: list[dict[str, Any]] = []
        seeds, plan = design.seed_list()[: None if len(self.text.held_out) else 1], self._plan()
        with Progress("Ablation", len(plan) * len(seeds), "results") as progress:
            for seed, (model, budget, arm, steps) in product(seeds, plan):
                result = self._result(model, arm, seed, steps)
                run = {"model": model, "memory": arm, "seed": seed, "budget": budget}
                runs.append(result | run | {"steps": steps, "tokens": self.text.tokens_in(steps)})
                scores = zip(result["chunk_tokens"], result["chunk_losses"], strict=True)
                chunks += [[*run.values(), chunk, *score] for chunk, score in enumerate(scores)]
                gates += result["gates"] if budget == design.budgets[0] else []
                progress.advance()
        return {
            "ablation": pd.DataFrame(runs, columns=_RUN_COLUMNS),
            "chunks": pd.DataFrame(chunks, columns=_CHUNK_COLUMNS),
            "gates": pd.DataFrame(gates),
        }

    def _plan(self) -> Sequence[tuple[str, str, str, int]]:
        """List (model, budget, arm, steps). The full memory's one run serves both budgets."""
        design, plan = self.design, []
        if not len(self.text.held_out):
            return [(model, design.budgets[0], "full", design.max_steps) for model in design.models]
        for model, budget in product(design.models, design.budgets):
            speeds = self._speeds(model) if budget == "time" else {}
            for arm in (*MEMORIES, *(design.arms if budget == "tokens" else ())):
                plan.append((model, budget, arm, round(design.max_steps * speeds.get(arm, 1))))
        return plan

    def _speeds(self, model: str) -> dict[str, float]:
        """Return how many steps each control takes in the time of one with the full memory."""
        if not (path := self.scratch / f"{model}-speeds.json").exists():
            seed, steps = self.design.seed_list()[0], self.design.max_steps
            jobs = {arm: self._job(model, arm, seed, steps) for arm in MEMORIES}
            count = min(_TIMED_STEPS, steps)
            seconds = step_seconds(jobs, [(2 * n + 1) * steps // (2 * count) for n in range(count)])
            full = np.array(seconds["full"])
            # A control does part of the full memory's work, so a ratio below 1 is noise.
            speeds = {name: max(1.0, np.median(full / seconds[name])) for name in CONTROLS}
            write_json(path, speeds)
            say(f"The memory adds {speeds['none'] - 1:.0%} to a step of the {model} model.")
        return json.loads(path.read_bytes())

    def _result(self, model: str, arm: str, seed: int, steps: int) -> dict[str, Any]:
        name = arm if arm in MEMORIES else fingerprint_value(arm)  # Fit for a file
        path = self.scratch / f"run-{model}-{name}-{seed}-{steps}.json"
        if not path.exists():
            write_json(path, self._train(model, arm, seed, steps, path.with_suffix("")))
            remove(path.with_suffix(""))
        return json.loads(path.read_bytes())

    def _job(self, model: str, arm: str, seed: int, steps: int) -> Any:
        if self._uncollected > _FEW_BYTES:
            gc.collect()  # Frees earlier runs' tables before the next are made, but takes time.
            self._uncollected = 0
        self._uncollected += self.design.layout(0, arm).training_bytes * (arm != "none")
        return make_job(self.design, self.text.data(seed), model, arm, seed, steps)

    def _train(self, model: str, arm: str, seed: int, steps: int, folder: Path) -> dict[str, Any]:
        job, base = self._job(model, arm, seed, steps), self.text.base
        label = f"{model}, {arm}, seed {seed}"
        result = {"loss": np.nan, "chunk_losses": [], "chunk_tokens": [], "gates": []}
        try:
            # The tables can be large, so they are saved only at a stop and at the end.
            shown = label if self.text.tokens_in(steps) > _LONG_RUN else None
            history = train(job, checkpoints=folder, save_steps=steps, label=shown)
        except DivergedError:
            if arm in MEMORIES:
                raise
            warn(f"The run of {label} diverged; the others continue.")
            return result | {"seconds": np.nan}
        if len(chunks := self.text.held_out):
            if isinstance(job, CausalJob):
                result |= job.score(chunks)
            else:
                result |= masked_score(job.logits, chunks, base.vocabulary, device=job.device)
            say(f"Held-out loss at step {steps:,}: {result['loss']:.3f} ({label})")
        if arm == "full" and seed == self.design.seed_list()[0]:
            result["gates"] = [{"model": model} | row for row in self._gates(job.model)]
            if model == self.saved_model:
                with atomic_folder(self.scratch / "model") as saved:
                    write_memory_model(job.model, base.tokenizer, saved)
        return result | {"seconds": round(history.seconds, 4)}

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
