"""The dry step of a method, which identifies the code that pretrains a model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch

from nawah_lib.ngram.layout import MemoryConfig
from nawah_lib.pretrain.checks import Checked, check_method, check_model, require_labels
from nawah_lib.pretrain.data import ArrayTokens, ChunkStream, Data, Ids
from nawah_lib.pretrain.head import new_head
from nawah_lib.pretrain.job import PretrainJob, mask_version
from nawah_lib.pretrain.lesson import random_targets
from nawah_lib.pretrain.memory import Memory
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import layers_of, patches_of
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.runs.errors import InputError
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.dry_step import digest, dry_step, isolated, with_fixed_weights
from nawah_lib.training.optimizers import Muon

# Changing any of these would change every stored dry step.
_TEXT_TOKENS = 2**16  # Of the bins, for a mask that reads words
_REPEATS, _MOST_TOKENS = 128, 2**19  # Of every id, for a mask with a number for each
_CHUNKS, _LENGTH, _TEXTS = 2, 128, 32  # Of the step
_TRAINED_LAYERS, _TABLE_ROWS = 2, 251
_STEPS = 100  # Of its schedule, of which it is the first


def method_dry_step(
    build: Callable[[], Any],
    data: Data,
    recipe: Recipe,
    method: Method,
    memory: MemoryConfig | None = None,
    steps: int = 0,
) -> dict[str, Any]:
    """Return what identifies the masks, and one step of `build()`'s model on two short chunks.

    It depends on the bins and on the step's shape, but not on the run's seed. Muon updates only
    the first layers, since in a large model it would cost more than the forward pass.
    The method's schedule is sampled over the run's `steps`, if they are known.
    """
    check_method(method, recipe)
    with isolated():
        masks = list(_masks(data, recipe, method))
    require_labels(sum(int((labels != IGNORE).sum()) for _, labels in masks))
    scheduled = {}
    if method.schedule:
        steps = steps or _STEPS
        rates = [Checked(method).schedule(n * steps // _STEPS, steps) for n in range(_STEPS)]
        scheduled["schedule"] = float(np.dot(rates, range(1, _STEPS + 1)))
    length = min(data.stream.length, _LENGTH)
    ids, labels = (np.concatenate(part)[:_CHUNKS, :length] for part in zip(*masks, strict=True))
    stream = ChunkStream({"text": ArrayTokens(_text(data).ravel())}, length, seed=0)
    small = Data(stream, data.vocabulary, data.tokenizer_dir, _CHUNKS)
    recipe = replace(recipe, warmup_steps=0, mask_version=1)
    recipe = replace(recipe, texts_per_chunk=_TEXTS // _CHUNKS, spelling_rate_scale=0.0)
    method = replace(method, mask=lambda *_: (ids, labels), schedule=None)
    memory = memory and replace(memory, table_rows=_TABLE_ROWS)
    built: list[Any] = []

    def checked() -> Any:
        check_model(model := build(), data)
        if model in built:
            raise InputError(
                "Method's model returned the same object again, which a run would have changed. "
                "Build a new model at each call, and add your hooks to it there."
            )
        built.append(model)
        return model

    def job() -> PretrainJob:
        model = with_fixed_weights(checked)
        made = PretrainJob(
            *(model, small, recipe, method, _STEPS),
            seed=0,
            micro_batch=_CHUNKS,
            device=torch.device("cpu"),
            memory=Memory(memory) if memory else None,
            head=new_head(model, small) if recipe.text_weight else None,
            plain=True,  # The model's own forward pass, whatever is patched there
        )
        if recipe.text_weight:
            made.add_texts(random_targets(small, model.config.hidden_size, _TEXTS), keeps=True)
        later = set(map(id, layers_of(model)[_TRAINED_LAYERS:].parameters()))
        for muon in (one for one in made.optimizers if isinstance(one, Muon)):
            for group in muon.param_groups:
                group["params"] = [p for p in group["params"] if id(p) not in later]
        # A step may look at the run's own stream, but whatever it chooses, it gets these batches.
        batches, made.data = made.prepare(0), replace(data, chunks_per_step=_CHUNKS)
        made.prepare = lambda *_: batches  # type: ignore[method-assign, assignment]
        return made

    numbers = dry_step(job)
    patches = [f"{kind.__name__}.{name}" for kind, name, _ in patches_of(built[-1])]
    masked = digest(array for pair in masks for array in pair)
    return {"patches": ", ".join(sorted(patches)), **scheduled, **numbers, "masks": masked}


def _text(data: Data) -> Ids:
    """Return chunks from all over the bins, whatever the order of the stream."""
    total = sum(data.stream.counts.values())
    count = min(total, max(_CHUNKS, _TEXT_TOKENS // data.stream.length))
    return data.checked(data.stream.read(np.arange(count) * total // count))


def _masks(data: Data, recipe: Recipe, method: Method) -> Iterator[tuple[Ids, Ids]]:
    """Mask text, and for a user's mask every id many times, in training's shapes and rates."""
    size, length, rng = data.vocabulary.size, data.stream.length, np.random.default_rng(0)
    rows = data.chunks_per_step if mask_version(recipe, length) == 1 else 1
    rates = [recipe.phase_at(step, _STEPS, length).mask_rate for step in (0, _STEPS - 1)]
    repeats = min(_REPEATS, max(1, _MOST_TOKENS // size)) if "mask" in method.own else 0
    ids = np.append(_text(data), rng.permutation(np.arange(size).repeat(repeats)))
    calls = np.resize(ids, (-(-len(ids) // (rows * length)), rows, length))
    for tokens, rate in zip(calls, cycle(rates)):
        corrupted, labels = Checked(method).mask(tokens, rate, data.vocabulary, rng, whole=False)
        yield corrupted.copy(), labels.copy()  # A mask may reuse its arrays.
