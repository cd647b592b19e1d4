"""Fine-tune an encoder, with a head on top, on labelled texts."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from random import Random
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from nawah_lib.evaluate.encoder import Backbone, Encoder, word_embeddings
from nawah_lib.evaluate.linear import TFIDF_C, Linear, fit_sparse, fit_tfidf
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.spelling import SpelledTable, augment, augment_tagged
from nawah_lib.evaluate.tasks import Indices
from nawah_lib.evaluate.windows import Window, Windowing
from nawah_lib.runs.errors import warn
from nawah_lib.training.devices import has_bf16, short_text_attention
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.loop import steps_within, train
from nawah_lib.training.schedules import warmup_hold_decay

NARROW = 256  # Up to this width a model has much to learn from its task, and from TF-IDF.
FEW_LAYERS = 2  # That a narrow model keeps, if the others add little to its text vectors
_RATE, _PAIR_RATE = 1e-3, 3e-4  # At most. A higher rate can leave pairs at chance for good.
_SMALL = 12 * NARROW**2  # Layers times width squared, up to which many passes pay
_POOL = 16  # Batches whose texts are sorted by length together
_PIECE_BOOST = 20.0  # Of the learning rate of the word table's pieces
_DISTILLED_ROWS = 5000  # With fewer, distilling TF-IDF gains nothing.
_DISTILLED_LABELS = 500  # With more, its weights take gigabytes.
_SOFT = 0.5  # The part of a target that is TF-IDF's
_TEMPERATURE = 0.2  # An SVM's margins are about 1, and make flat probabilities as they are.
_WARMUP = 20  # Steps, at least
_MOST_EPOCHS = 60  # That `max_minutes` is filled with
_STEPPING = 0.9  # Of the time; the rest goes into preparing each pass.
_LONG = 4e9  # Tokens times width squared that take a CPU core about a minute
_HELD = 4  # A step holds the activations of so many windows for each of its texts.
_BF16_WIDTH = 128  # In a narrower model, casts take longer than bfloat16 saves.
_IGNORE = -100  # The label of a word that is padding


def default_learning_rate(hidden_size: int, layers: int, pair: bool = False) -> float:
    """Return a peak learning rate: with 12 layers, 5e-4 at width 128, 1e-4 at 384, 3e-5 at 768."""
    rate = 5e-4 * (128 / hidden_size) ** 1.5 * 12 / layers
    return float(f"{min(rate, _PAIR_RATE if pair else _RATE):.0e}")


def default_epochs(rows: int, hidden_size: int, layers: int) -> int:
    """Return 5 passes, or up to 12 for a small model, and up to 16 if it is shallow too.

    Few rows teach little more than the probe knows, and very many need few passes.
    """
    most, texts = (16, 500_000) if layers <= FEW_LAYERS else (12, 72_000)
    is_small = layers * hidden_size**2 <= _SMALL
    return max(5, min(most, rows // 150, texts // rows)) if is_small else 5


class Classifier(nn.Module):
    """Token ids to logits, through one of transformers' classifiers. No dropout."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = body

    def train(self, mode: bool = True) -> Self:
        # On a CPU, dropout costs a third of a step and rules out the fused attention kernel.
        return super().train(False)

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.body(**inputs).logits


class LinearClassifier(Classifier):
    """An encoder, and a linear head on its features that starts as the probe."""

    def __init__(self, encoder: Encoder, probe: Linear) -> None:
        super().__init__(encoder.model)
        self.encoder = encoder
        self.weight = nn.Parameter(torch.tensor(probe.weight, dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(probe.bias, dtype=torch.float32))

    def forward(self, **inputs: Tensor) -> Tensor:
        features = self.encoder(**inputs)
        with torch.autocast(features.device.type, enabled=False):  # A probe's weights are large.
            return nn.functional.linear(features, self.weight, self.bias)


def plan_batches(lengths: Sequence[int], size: int, seed: int | Sequence[int]) -> list[Indices]:
    """Return each step's examples. A pass has each once, and a batch needs little padding."""
    random, known, batches = np.random.default_rng(seed), np.asarray(lengths), []
    order = random.permutation(len(known))
    for pool in np.array_split(order, -(-len(order) // (size * _POOL))):
        by_length = pool[np.argsort(known[pool], kind="stable")]
        batches += np.array_split(by_length, -(-len(pool) // size))
    return [batches[i] for i in random.permutation(len(batches))]


def distillation_targets(
    texts: Sequence[str], labels: Indices, classes: int
) -> Callable[[Sequence[str]], Tensor]:
    """Fit TF-IDF, and return what gives the targets of these texts once they are augmented.

    Its letter pieces read a misspelt word well, and it tells how much of a label is left.
    """
    transform = fit_tfidf(texts)
    teacher = fit_sparse(transform(texts), labels, classes, TFIDF_C)

    def targets(augmented: Sequence[str]) -> Tensor:
        scores = torch.from_numpy(teacher(transform(augmented))).float()
        mixed = _SOFT * (scores / _TEMPERATURE).softmax(dim=1)
        mixed[np.arange(len(labels)), labels] += 1 - _SOFT
        return mixed

    return targets


def _by_window(examples: Sequence[Sequence[Window]], tags: Indices) -> tuple[Any, list[Indices]]:
    """Make each of a tagger's windows an example, with its own words' tags."""
    windows = [window for own in examples for window in own]
    ends = np.cumsum([len(window.places) for window in windows])
    return [[window] for window in windows], np.split(tags, ends[:-1])


class _FineTune(Job):
    words: SpelledTable
    make: Callable[[int], Batch]  # A step's batch
    multi_label: bool
    bf16: bool

    def prepare(self, step: int) -> list[Batch]:
        return [self.make(step)]

    def loss(self, batch: Batch) -> Tensor:
        self.words.write(batch["tokens"])
        inputs = {name: batch[name] for name in batch if name.endswith(("_ids", "_mask"))}
        texts, windows = len(batch["labels"]), len(batch["input_ids"])
        if windows <= (most := _HELD * texts):
            logits = self._logits(inputs)
        else:  # Each part is run again in the backward pass, so memory does not grow with a text.
            starts = range(0, windows, most)
            parts = ({k: v[i : i + most] for k, v in inputs.items()} for i in starts)
            logits = torch.cat([checkpoint(self._logits, p, use_reentrant=False) for p in parts])
        if "words" in batch:
            logits = batch["words"] @ logits
        if windows > texts:  # Any one of a text's windows can carry its label.
            logits = torch.stack([own.amax(dim=0) for own in logits.split(batch["windows"])])
        if self.multi_label:
            return binary_cross_entropy_with_logits(logits, batch["labels"].float())
        last = logits.ndim - 2  # Of the axes that count units: texts, and a tagger's words
        return cross_entropy(logits.flatten(0, last), batch["labels"].flatten(0, last))

    def _logits(self, inputs: Batch) -> Tensor:
        if not self.bf16:
            return self.model(**inputs)
        attention = short_text_attention(inputs["input_ids"])
        with torch.autocast(self.device.type, torch.bfloat16), attention:
            return self.model(**inputs).float()

    def rate(self, step: int) -> float:
        # A probe can rest on slight differences, which a few full steps would wipe out.
        return warmup_hold_decay(step, self.steps, max(_WARMUP, self.steps // 16), 0.9)

    def out_of_memory_advice(self) -> str:
        return "Fine-tune with a smaller batch_size or max_length."


def fine_tune(
    model: Classifier,
    backbone: Backbone,
    examples: Sequence[Sequence[Window]],
    targets: Any,
    settings: DownstreamSettings,
    *,
    texts: Sequence[str] = (),
    how: Windowing | None = None,
    entity_tags: Sequence[str] = (),
    learning_rate: float,
    has_vectors: bool = False,
    seed: int,
) -> None:
    """Train all of `model` in place, for the settings' epochs or minutes, whichever ends first.

    `examples` has each text's windows, and `targets` each unit's class, or a 0 or 1 for each label.
    With `texts`, each pass has new noise, and splits them `how`. `entity_tags` names the classes,
    if they mark entities. `has_vectors` says that the model was trained for text vectors.
    """
    started, windows = time.perf_counter(), [window for own in examples for window in own]
    tagging, width = windows[0].places is not None, backbone.width
    count = len(windows if tagging else examples)
    size = settings.batch_size or max(16, min(64, count // 64, 8192 // width))
    # Few targets would overwrite what such a model's word table knows.
    boost = min(_PIECE_BOOST, max(2.0, len(targets) / 750)) if has_vectors else _PIECE_BOOST
    multi_label, noise = targets.ndim == 2, (settings.noise or 0.0) * bool(texts)
    classes, distil = backbone.apply(model.to(backbone.device), windows[:1]).shape[1], None
    suits = count >= _DISTILLED_ROWS and classes <= _DISTILLED_LABELS and width <= NARROW
    if noise and suits and not (multi_label or tagging):
        distil = distillation_targets(texts, targets, classes)

    @lru_cache(1)
    def one_pass(number: int) -> tuple[Sequence[Sequence[Window]], Any, list[Indices]]:
        own, wanted, random = examples, targets, Random(f"{seed} {number}")
        if noise and tagging:
            augmented, wanted = augment_tagged(texts, targets, entity_tags, noise, random)
            own = backbone.windows(augmented, by_word=True)
        elif noise:
            augmented = augment(texts, None if multi_label else targets, noise, random)
            own = backbone.windows(augmented, how=how)
            wanted = distil(augmented) if distil else targets
        if tagging:
            own, wanted = _by_window(own, wanted)
        return own, wanted, plan_batches([len(one[0].ids) for one in own], size, [seed, number])

    def make(step: int) -> Batch:
        rows, labels, batches = one_pass(step // steps_a_pass)
        chosen = batches[step % steps_a_pass % len(batches)]  # Noise may change their number.
        own = [torch.as_tensor(labels[i]) for i in chosen]
        stacked = pad_sequence(own, True, _IGNORE) if own[0].ndim else torch.stack(own)
        batch = backbone.pad([window for i in chosen for window in rows[i]])
        if tagging:  # (windows, words, tokens) weights, which average each word's tokens
            each = np.eye(batch["input_ids"].shape[1], dtype=np.float32)
            means = [torch.from_numpy(rows[i][0].read(each)) for i in chosen]
            batch["words"] = pad_sequence(means, batch_first=True)
        counts, tokens = [len(rows[i]) for i in chosen], np.unique(batch["input_ids"].numpy())
        return {**batch, "labels": stacked, "windows": counts, "tokens": tokens}

    def new_job(steps: int) -> _FineTune:
        seen = np.unique(np.concatenate([w.ids for own in (windows, *one_pass(0)[0]) for w in own]))
        table = word_embeddings(model.body)
        for module in model.modules():  # On a CPU, a gradient for all rows can take most of a step.
            if isinstance(module, nn.Embedding) and module.weight is table:
                module.sparse = table.is_cpu
        words = SpelledTable(table, backbone.tokenizer, seen, learning_rate * boost)
        others = {n: p for n, p in model.named_parameters() if p.requires_grad and p is not table}
        adam = torch.optim.Adam(others.values(), learning_rate, (0.9, 0.99), fused=True)
        job = _FineTune(model, [adam, words], steps, seed=seed)
        job.trainable = others  # Clipping the table's gradient would cost a pass over all its rows.
        job.words, job.make, job.multi_label = words, make, multi_label
        job.bf16 = width >= _BF16_WIDTH and has_bf16(backbone.device)
        return job

    steps_a_pass = len(one_pass(0)[2])
    depth = getattr(model.body.config, "num_hidden_layers", 12)
    usual = _MOST_EPOCHS if settings.max_minutes else default_epochs(count, width, depth)
    steps = (settings.epochs or usual) * steps_a_pass
    if settings.max_minutes:
        weights, seconds = copy.deepcopy(model.state_dict()), 60 * settings.max_minutes
        fitting = steps_within(new_job(steps_a_pass), seconds)
        model.load_state_dict(weights)
        left = _STEPPING * (1 - (time.perf_counter() - started) / seconds)
        steps = min(steps, max(1, int(left * fitting)))
        if steps < steps_a_pass:
            warn(f"max_minutes leaves {steps:,} of one pass's {steps_a_pass:,} steps. Raise it.")
    work = steps / steps_a_pass * sum(len(window.ids) for window in windows) * width**2
    train(job := new_job(steps), label="Fine-tuning" if work > _LONG else None)
    job.words.write()
