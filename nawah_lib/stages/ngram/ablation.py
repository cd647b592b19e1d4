"""The ablation's text and runs: each model with no memory, a one-row table and the full memory.

Whole documents are held out. Held-out chunks, as in 04_pretrain, would flatter a memory, which can
learn an article's names from the rest of the same article.
"""

import gc
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nawah_lib.bins.overlap import Part, leaks_in_tokens
from nawah_lib.bins.tokens import Tokens
from nawah_lib.ngram.layer import NGramMemory
from nawah_lib.ngram.model import gate_values, write_memory_model
from nawah_lib.pretrain.data import ChunkStream, Data, Ids
from nawah_lib.pretrain.heldout import masked_score
from nawah_lib.pretrain.recipes import FAST
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import atomic_folder, remove, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.stages.ngram.causal import CAUSAL, CausalJob
from nawah_lib.stages.ngram.settings import CONTROLS, MEMORIES, Arm, NGramSettings
from nawah_lib.stages.pretrain.data import make_data
from nawah_lib.stages.pretrain.job import MaskedJob, MemoryJob, memory_config
from nawah_lib.tokenizer.folder import offsets_with_spaces
from nawah_lib.training.devices import wait_for
from nawah_lib.training.job import Job
from nawah_lib.training.loop import DivergedError, Stepper, train

_SPREAD = 8  # Where text is plentiful, every eighth chunk is scored, so more documents take part
_LONGEST_DOCUMENT = 2**20
_TIMED_STEPS, _STEPS_IN_A_ROW = 30, 8
_SCORES = ("loss", "chunk_losses", "chunk_tokens")
_FEW_NUMBERS = 2**20  # Tables this small can wait for the garbage collector.
_RUN_COLUMNS = ["model", "memory", "seed", "loss", "seconds", "budget", "steps", "tokens"]
_CHUNK_COLUMNS = ["model", "memory", "seed", "budget", "chunk", "tokens", "loss"]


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
    """Training streams for each seed, and one set of held-out chunks for all runs.

    Held-out chunks that training has too are left out: always if the split is made here, and
    above a tenth if it is the user's. `remarks` says so, and `held_out` may end up empty.
    """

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
        chunks, stream = self.base.checked(np.concatenate(held_out)), self.data(0).stream
        self.steps_per_pass = stream.steps_per_pass(settings.chunks_per_step)
        used = [Part(sources[name], count * length) for name, count in stream.counts.items()]
        ids = self.base.vocabulary.specials
        self.leaks = leaks = leaks_in_tokens(chunks, used, marks=(ids.bos, ids.eos))
        self.held_out = chunks[leaks.judged if valid else ~leaks.leaked]
        remark = leaks.describe("held-out chunks", verdict=bool(valid) or leaks.share == 1)
        if not valid and 0 < leaks.share < 1:
            remark += " They are left out of the score."
        self.remarks = [remark] if leaks.count or leaks.looked_at < 1 else []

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


class _MemoryJob(MemoryJob):
    def __init__(self, *arguments: Any, edit: Callable[[NGramMemory], None]) -> None:
        self._edit = edit
        super().__init__(*arguments)

    def build(self) -> torch.nn.Module:
        model = super().build()
        self._edit(self.memory)  # Before the optimisers, which then train what it adds
        return model


def make_job(
    settings: NGramSettings, data: Data, model: str, memory: str | Arm, seed: int, steps: int
) -> MaskedJob | CausalJob:
    """Return one arm's job. A seed gives all arms the same backbone, order of text and masks."""
    arm, kind = (memory, "full") if isinstance(memory, Arm) else (Arm(), memory)
    recipe = (CAUSAL if model == "causal" else FAST).with_options(arm.recipe_options or {})
    scale, muon = arm.rate_scale or settings.rate_scale_of(kind), recipe.muon_learning_rate
    recipe = replace(
        recipe, learning_rate=scale * recipe.learning_rate, muon_learning_rate=muon and scale * muon
    )
    one = settings.pretraining(seed)
    if kind == "none":
        return (CausalJob if model == "causal" else MaskedJob)(one, data, steps, recipe)

    def edit(layer: NGramMemory) -> None:
        if arm.edit and (result := arm.edit(layer)) is not None and result is not layer:
            raise InputError(
                f"An arm's edit returned a {type(result).__name__}, which would not be used. "
                "Change the layer that it is given, and return nothing."
            )

    config = replace(memory_config(one), one_row=kind == "one_row", **arm.memory_changes())
    job = CausalJob if model == "causal" else _MemoryJob
    return job(one, data, steps, recipe, config, edit=edit)


def step_seconds(jobs: dict[str, Job], steps: list[int]) -> dict[str, list[float]]:
    """Time `steps` of each job, in turns, so that a busy machine slows all of them alike.

    The jobs first take the last and the first of these steps untimed, which compiles what they
    need. They are left partly trained. Where steps are read ahead, as on a GPU, that works only in
    their order, so each time is the mean of a few steps in a row, after one that is not timed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    with ExitStack() as stack:
        steppers = {name: stack.enter_context(Stepper(job)) for name, job in jobs.items()}
        for step in [steps[-1], steps[0], *steps]:
            for name, stepper in steppers.items():
                stepper.job.model.train()
                timed, last = range(step, step + 1), stepper.job.steps
                if stepper.reads_ahead and last > 1:
                    first = max(0, min(step, last - 1 - _STEPS_IN_A_ROW))
                    stepper.run(first)
                    wait_for(stepper.job.device)
                    timed = range(first + 1, min(last, first + 1 + _STEPS_IN_A_ROW))
                started = time.perf_counter()
                for one in timed:
                    stepper.run(one)
                wait_for(stepper.job.device)
                seconds[name].append((time.perf_counter() - started) / len(timed))
    return {name: times[2:] for name, times in seconds.items()}


class Ablation:
    """Trains the arms. Each result is kept in `scratch`, and so is a run that is stopped."""

    def __init__(
        self,
        settings: NGramSettings,
        text: StudyText,
        scratch: Path,
        saved_model: str = "",
        arms: Mapping[str, Arm] | None = None,
    ) -> None:
        """The first seed's `saved_model` with the full memory is saved to `scratch / "model"`."""
        self.settings, self.text, self.scratch = settings, text, scratch
        self.saved_model, self.tokenizer = saved_model, text.base.tokenizer
        self.arms = settings.own_arms() if arms is None else arms
        self.chunks = pd.DataFrame(columns=_CHUNK_COLUMNS)  # After `run`: each chunk's loss

    def run(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return a row for each arm, seed and budget, and the first seed's gates.

        With no held-out text there is nothing to compare, so only the gates' runs are made.
        """
        settings, rows, chunks = self.settings, [], []
        gates: list[dict[str, Any]] = []
        if len(self.text.held_out):
            seeds = settings.seed_list
            plan = [arm for model in settings.models for arm in self._plan(model)]
        else:
            seeds = settings.seed_list[:1]
            plan = [(m, "full", settings.budgets[0], settings.max_steps) for m in settings.models]
        with Progress("Ablation", len(plan) * len(seeds), "results") as progress:
            for seed in seeds:
                data = self.text.data(seed)
                for model, memory, budget, steps in plan:
                    result = self._result(data, model, memory, seed, steps)
                    gates += result["gates"] if budget == settings.budgets[0] else []
                    loss, losses, tokens = (result[key] for key in _SCORES)
                    trained = steps * settings.chunks_per_step * settings.seq_len
                    rows.append(
                        [model, memory, seed, loss, result["seconds"], budget, steps, trained]
                    )
                    scored = enumerate(zip(tokens, losses, strict=True))
                    chunks += [[model, memory, seed, budget, n, *score] for n, score in scored]
                    progress.advance()
        self.chunks = pd.DataFrame(chunks, columns=_CHUNK_COLUMNS)
        return pd.DataFrame(rows, columns=_RUN_COLUMNS), pd.DataFrame(gates)

    def _plan(self, model: str) -> Iterator[tuple[str, str, str, int]]:
        """Yield (model, memory, budget, steps). The full memory's one run serves both budgets."""
        settings, seed = self.settings, self.settings.seed_list[0]
        for arm in self.arms.values():  # A faulty one fails now, and not after the others' runs.
            self._free_tables()
            with Stepper(make_job(settings, self.text.data(seed), model, arm, seed, 1)) as stepper:
                stepper.rehearse()
            del stepper
        for budget in settings.budgets:
            for memory in (*MEMORIES, *(self.arms if budget == "tokens" else ())):
                timed = budget == "time" and memory in CONTROLS
                more = self._speeds(model)[memory] if timed else 1
                yield model, memory, budget, round(settings.max_steps * more)

    def _speeds(self, model: str) -> dict[str, float]:
        """Return how many steps each control takes in the time of one with the full memory."""
        settings, path = self.settings, self.scratch / f"{model}-speeds.json"
        if not path.exists():
            seed, steps = settings.seed_list[0], settings.max_steps
            data = self.text.data(seed)
            self._free_tables()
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

    def _result(self, data: Data, model: str, memory: str, seed: int, steps: int) -> dict[str, Any]:
        name = memory if memory in MEMORIES else fingerprint_value(memory)  # Fit for a file
        path = self.scratch / f"run-{model}-{name}-{seed}-{steps}.json"
        checkpoints = path.with_suffix("")
        if not path.exists():
            write_json(path, self._train(data, model, memory, seed, steps, checkpoints))
            remove(checkpoints)
        return json.loads(path.read_text(encoding="utf-8"))

    def _train(
        self, data: Data, model: str, memory: str, seed: int, steps: int, checkpoints: Path
    ) -> dict[str, Any]:
        self._free_tables()
        job = make_job(self.settings, data, model, self.arms.get(memory, memory), seed, steps)
        label = f"{model}, {memory}, seed {seed}"
        long = steps * self.settings.chunks_per_step * self.settings.seq_len > 10**7
        result: dict[str, Any] = dict(zip(_SCORES, (np.nan, [], []), strict=True))
        result |= {"seconds": np.nan, "gates": []}
        try:
            # The tables can be large, so they are saved only at a stop and at the end.
            history = train(
                job, checkpoints=checkpoints, save_steps=steps, label=label if long else None
            )
        except DivergedError:
            if memory in MEMORIES:
                raise
            warn(f"The run of {label} diverged; the others go on.")
            return result
        if len(chunks := self.text.held_out):
            if isinstance(job, CausalJob):
                result |= job.score(chunks)
            else:
                result |= masked_score(job.logits, chunks, data.vocabulary, device=job.device)
            say(f"Held-out loss at step {steps:,}: {result['loss']:.3f} ({label})")
        if memory == "full" and seed == self.settings.seed_list[0]:
            result["gates"] = [{"model": model} | row for row in self._gates(job.model)]
            if model == self.saved_model:
                with atomic_folder(self.scratch / "model") as folder:
                    write_memory_model(job.model, self.tokenizer, folder)
        return result | {"seconds": round(history.seconds, 4)}

    def _free_tables(self) -> None:
        """Free the last run's tables before the next are made. A collection takes its time."""
        layouts = [self.settings.layout(0, arm) for arm in (None, *self.arms.values())]
        if any(one.total_rows * one.embedding_dim > _FEW_NUMBERS for one in layouts):
            gc.collect()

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
