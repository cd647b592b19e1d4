"""The ablation's text and runs: each model with no memory, a one-row table and the full memory.

Whole documents are held out. Held-out chunks, as in 04_pretrain, would flatter a memory, which can
learn an article's names from the rest of the same article.
"""

import gc
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nawah_lib.bins.tokens import Tokens
from nawah_lib.ngram.model import gate_values, write_memory_model
from nawah_lib.pretrain.data import ChunkStream, Data, Ids
from nawah_lib.pretrain.heldout import masked_score
from nawah_lib.pretrain.recipes import FAST
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import write_json
from nawah_lib.stages.ngram.causal import CAUSAL, CausalJob
from nawah_lib.stages.ngram.results import CONTROLS, MEMORIES
from nawah_lib.stages.ngram.settings import NGramSettings
from nawah_lib.stages.pretrain.data import make_data
from nawah_lib.stages.pretrain.job import MaskedJob, MemoryJob, memory_config
from nawah_lib.tokenizer.folder import load_tokenizer, offsets_with_spaces
from nawah_lib.training.devices import wait_for
from nawah_lib.training.job import Job
from nawah_lib.training.loop import Stepper, train

_SPREAD = 8  # Where text is plentiful, every eighth chunk is scored, so more documents take part
_LONGEST_DOCUMENT = 2**20


@dataclass(frozen=True)
class _Start:
    """The first `length` tokens of a language."""

    tokens: Tokens
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self, start: int, count: int) -> NDArray:
        return self.tokens.read(start, count)


class StudyText:
    """Training streams for each seed, and one set of held-out chunks for all runs."""

    def __init__(
        self, settings: NGramSettings, sources: dict[str, Tokens], valid: dict[str, Tokens]
    ) -> None:
        self.settings = settings
        self.base = make_data(settings.pretraining(settings.seed), sources)
        count, length = -(-settings.holdout_chunks // len(valid or sources)), settings.seq_len
        self.training = {name: _Start(tokens, len(tokens)) for name, tokens in sources.items()}
        if valid:
            make_data(settings.pretraining(settings.seed).replace(chunks_per_step=1), valid)
            held_out = [_spread(tokens, 0, count, length) for tokens in valid.values()]
        else:
            held_out = []
            for name, tokens in sources.items():
                cut = self._cut(name, tokens, count * length)
                self.training[name] = _Start(tokens, cut)
                held_out.append(_spread(tokens, cut, count, length))
        self.held_out = self.base.checked(np.concatenate(held_out))
        self.steps_per_pass = self.data(0).stream.steps_per_pass(settings.chunks_per_step)

    def data(self, seed: int) -> Data:
        """Return the training text, with equal shares of the languages, in this seed's order."""
        stream = ChunkStream(self.training, self.settings.seq_len, seed=seed)
        return replace(self.base, stream=stream)

    def samples(self) -> dict[str, Ids]:
        """Return the first `survey_tokens` of each language."""
        most = self.settings.survey_tokens
        return {
            name: self.base.checked(source.read(0, min(most, len(source))).astype(np.int64))
            for name, source in self.training.items()
        }

    def _cut(self, language: str, tokens: Tokens, needed: int) -> int:
        """Return where the held-out text starts: at a document, unless one fills half the text."""
        if 2 * needed > len(tokens):
            raise InputError(
                f"holdout_chunks {self.settings.holdout_chunks:,} would keep back {needed:,} of "
                f"the {len(tokens):,} tokens of {language}, which is over half. Lower "
                "holdout_chunks or seq_len, or give more text."
            )
        latest = len(tokens) - max(needed, min(_SPREAD * needed, len(tokens) // 20))
        earliest = max(len(tokens) // 2, latest - _LONGEST_DOCUMENT)
        window = tokens.read(earliest, latest + 1 - earliest)
        starts = np.flatnonzero(window == self.base.vocabulary.specials.bos)
        return earliest + int(starts[-1]) if len(starts) else latest


def _spread(tokens: Tokens, start: int, count: int, length: int) -> Ids:
    """Return up to `count` chunks, evenly spaced from `start` to the end."""
    available = (len(tokens) - start) // length
    chunks = np.arange(min(count, available)) * available // min(count, available)
    starts = (start + chunks * length).tolist()
    return np.stack([tokens.read(place, length) for place in starts]).astype(np.int64)


_TIMED_STEPS = 30


def make_job(
    settings: NGramSettings, data: Data, model: str, memory: str, seed: int, steps: int
) -> MaskedJob | CausalJob:
    """Return one arm's job. A seed gives all arms the same backbone, order of text and masks."""
    one, scale = settings.pretraining(seed), settings.rate_scale_of(memory)
    recipe = CAUSAL if model == "causal" else FAST
    muon_learning_rate = recipe.muon_learning_rate and scale * recipe.muon_learning_rate
    recipe = replace(
        recipe, learning_rate=scale * recipe.learning_rate, muon_learning_rate=muon_learning_rate
    )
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
                write_memory_model(job.model, self.tokenizer, self.scratch / "model")
        return {"loss": loss, "seconds": round(history.seconds, 4), "gates": gates}

    def _gates(self, model: Any) -> Iterator[dict[str, Any]]:
        bos = self.text.base.vocabulary.specials.bos
        for language, sentence in self.settings.shown_sentences.items():
            encoded = self.tokenizer.encode(sentence, add_special_tokens=False)
            gates = gate_values(model, torch.tensor([[bos, *encoded.ids]]))[0, 1:].tolist()
            spans = offsets_with_spaces(encoded)
            for place, ((start, end), gate) in enumerate(zip(spans, gates, strict=True)):
                # Cut from the sentence, a token that holds part of a letter shows that letter.
                token = sentence[start:end].replace(" ", "␣")
                yield {"language": language, "position": place, "token": token, "gate": gate}
