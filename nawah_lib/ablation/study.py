"""Train an ablation's runs one after another, keeping each, so that a stopped study resumes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nawah_lib.ablation.causal import CausalJob
from nawah_lib.ablation.design import CONTROLS, MEMORIES, NAMES, Design
from nawah_lib.ablation.jobs import make_job, step_seconds
from nawah_lib.ablation.text import StudyText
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
_RUN_COLUMNS = ["model", "memory", "seed", "loss", "seconds", "budget", "steps", "tokens"]
_CHUNK_COLUMNS = ["model", "memory", "seed", "budget", "chunk", "tokens", "loss"]


@dataclass
class Ablation:
    """Trains the arms. Each result is kept in `scratch`, and so is a run that is stopped.

    The first seed's full memories show their gates on `sentences`, which maps languages to texts.
    That of the design's `saved_model` is saved to `scratch / "model"`.
    """

    design: Design
    text: StudyText
    scratch: Path
    sentences: Mapping[str, str] = field(default_factory=dict)

    def run(self) -> dict[str, pd.DataFrame]:
        """Return the tables `ablation` (a row for each run and budget), `chunks` and `gates`."""
        runs, chunks, gates, plan = [], [], {}, self._plan()
        with Progress("Ablation", len(plan), "results") as progress:
            for seed, model, budget, arm, steps in plan:
                result = self._result(model, arm, seed, steps)
                run = {"model": model, "memory": arm, "seed": seed, "budget": budget}
                runs.append(result | run | {"steps": steps, "tokens": self.text.tokens_in(steps)})
                scores = zip(result["chunk_tokens"], result["chunk_losses"], strict=True)
                chunks += [[*run.values(), chunk, *score] for chunk, score in enumerate(scores)]
                if result["gates"]:
                    gates[model] = pd.DataFrame(result["gates"])
                progress.advance()
        return {
            "ablation": pd.DataFrame(runs, columns=_RUN_COLUMNS),
            "chunks": pd.DataFrame(chunks, columns=_CHUNK_COLUMNS),
            "gates": pd.concat(gates.values() or [pd.DataFrame()], ignore_index=True),
        }

    def _plan(self) -> Sequence[tuple[int, str, str, str, int]]:
        """List (seed, model, budget, arm, steps). The full memory's one run serves both budgets."""
        design, seeds, plan = self.design, self.design.seed_list(), []
        if not len(self.text.held_out):  # Nothing can be compared, but a model is still saved.
            return [
                (seeds[0], one, design.budgets[0], "full", design.steps) for one in design.models
            ]
        for seed, model, budget in product(seeds, design.models, design.budgets):
            speeds = self._speeds(model) if budget == "time" else {}
            for arm in (*MEMORIES, *(design.arms if budget == "tokens" else ())):
                plan.append((seed, model, budget, arm, round(design.steps * speeds.get(arm, 1))))
        return plan

    def _speeds(self, model: str) -> dict[str, float]:
        """Return how many steps each control takes in the time of one with the full memory."""
        if not (path := self.scratch / f"{model}-speeds.json").exists():
            seed, steps = self.design.seed_list()[0], self.design.steps
            count = min(_TIMED_STEPS, steps)
            timed = [(2 * n + 1) * steps // (2 * count) for n in range(count)]
            with ExitStack() as stack:
                jobs = {m: stack.enter_context(self._job(model, m, seed, steps)) for m in MEMORIES}
                seconds = step_seconds(jobs, timed)
            full = np.array(seconds["full"])
            # A control does part of the full memory's work, so a ratio below 1 is noise.
            speeds = {name: max(1.0, np.median(full / seconds[name])) for name in CONTROLS}
            write_json(path, speeds)
            say(f"The memory adds {speeds['none'] - 1:.0%} to a step of the {model} model.")
        return json.loads(path.read_bytes())

    def _result(self, model: str, arm: str, seed: int, steps: int) -> dict[str, Any]:
        """Return a run's stored result, training it unless it was scored on today's chunks."""
        name = arm if arm in MEMORIES else fingerprint_value(arm)  # Fit for a file
        path = self.scratch / f"run-{model}-{name}-{seed}-{steps}.json"
        result = json.loads(path.read_bytes()) if path.exists() else None
        if not result or len(result["chunk_tokens"]) != len(self.text.held_out):
            with self._job(model, arm, seed, steps) as job:
                result = self._train(job, model, arm, checkpoints := path.with_suffix(""))
            write_json(path, result)
            remove(checkpoints)
        return result

    @contextmanager
    def _job(self, model: str, arm: str, seed: int, steps: int) -> Iterator[Any]:
        yield (job := make_job(self.design, self.text.data(seed), model, arm, seed, steps))
        if job.memory:
            job.memory.release()

    def _train(self, job: Any, model: str, arm: str, checkpoints: Path) -> dict[str, Any]:
        base, label = self.text.base, f"{model}, {NAMES.get(arm, arm)}, seed {job.seed}"
        result = {"loss": np.nan, "chunk_losses": [], "chunk_tokens": [], "gates": []}
        try:
            # The tables can be large, so they are saved only at a stop and at the end.
            shown = label if self.text.tokens_in(job.steps) > _LONG_RUN else None
            history = train(job, checkpoints=checkpoints, save_steps=job.steps, label=shown)
        except DivergedError:
            if arm in MEMORIES:
                raise
            warn(f"The run of {label} diverged, so that arm gets no verdict. The others continue.")
            return result | {"seconds": np.nan}
        if len(chunks := self.text.held_out):
            if isinstance(job, CausalJob):
                result |= job.score(chunks)
            else:
                result |= masked_score(job.logits, chunks, base.vocabulary, device=job.device)
            say(f"Held-out loss at step {job.steps:,}: {result['loss']:.3f} ({label})")
        if arm == "full" and job.seed == self.design.seed_list()[0]:
            result["gates"] = [{"model": model} | row for row in self._gates(job.model)]
            if model == self.design.saved_model:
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
