"""Distillation targets: the vector that each short text should have.

With a teacher, the vectors are the teacher's. Without one, a word table learns them from the bins
alone, by telling which two crops lie near each other.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import normalize, pad

from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.method import TextLoss
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.table import Embed, Rows, TableLoss, embed, fit_table
from nawah_lib.pretrain.teacher import Teacher
from nawah_lib.pretrain.texts import retype, short_texts
from nawah_lib.training.models import pad_rows

MOST_TEXTS, MOST_TABLE_STEPS = 2**21, 2**13  # One process holds the texts and trains the table.
_HELD_OUT_TEXTS = 256  # Of each language
_TABLE_TEXTS, _TABLE_PAIRS = 2048, 768  # In a step of the table
_CROP, _FARTHEST = 32, 200  # Tokens
_CROPPED_TOKENS = 2**26  # Of each language
_SAMPLE = 2**16  # Texts from which a projection is fitted
_WHITENING = 0.25  # 0 keeps the variances of the teacher's components, and 0.5 evens them.
_TIMED_STEPS = 8


@dataclass(frozen=True)
class TextTargets:
    """Texts and their unit vectors. The last ones are held out, `held_out` of each language."""

    texts: Sequence[str]
    targets: Tensor
    held_out: dict[str, int]
    table: Tensor | None = None  # A word table that comes close to the targets

    @property
    def trained(self) -> int:
        """The number of texts to train on."""
        return len(self.texts) - sum(self.held_out.values())


def _encode(data: Data, texts: Sequence[str]) -> list[list[int]]:
    specials, longest = data.vocabulary.specials, data.stream.length - 2
    encoded = data.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
    return [[specials.bos, *one.ids[:longest], specials.eos] for one in encoded]


def augmented(data: Data, texts: Sequence[str], chosen: Ids, rng: np.random.Generator) -> Rows:
    """Return the ids of the chosen texts, each typed in a way that `rng` draws."""
    return _encode(data, [retype(texts[number], rng) for number in chosen.tolist()])


def project(vectors: NDArray[np.float16], width: int) -> Tensor:
    """Return a teacher's vectors on their first principal components, of unit length."""
    sample = torch.from_numpy(vectors[:_SAMPLE]).double()
    variances, axes = (one.flip(-1)[..., :width] for one in torch.linalg.eigh(sample.T.cov()))
    axes = (axes / variances.clamp(min=1e-3 * variances[0]) ** _WHITENING).float()
    centre = sample.mean(0).float()
    parts = [(part.float() - centre) @ axes for part in torch.from_numpy(vectors).split(_SAMPLE)]
    return pad(normalize(torch.cat(parts)), (0, width - axes.shape[1]))


def _crop_loss(data: Data, recipe: Recipe, text_loss: TextLoss, seed: int) -> TableLoss:
    """Return the loss by which each crop picks out the one that lies near it."""
    # Both sides learn here, so a plain pull would bring all vectors together.
    recipe = replace(recipe, cosine_weight=0.0, temperature=recipe.crop_temperature)
    stream, specials = data.stream, data.vocabulary.specials
    spoken = stream.language_of(training := np.sort(stream.trainable))
    # One language a step, or telling the languages apart would be most of the task.
    sources = [
        data.checked(stream.read(training[spoken == n][: _CROPPED_TOKENS // stream.length])).ravel()
        for n in np.unique(spoken)
    ]
    ends = [np.union1d(np.flatnonzero(one == specials.eos) + 1, [0, len(one)]) for one in sources]

    def loss(vectors: Embed, step: int) -> Tensor:
        rng = np.random.default_rng([seed, 3, step])
        tokens, edges = sources[step % len(sources)], ends[step % len(sources)]
        places = rng.integers(len(tokens), size=(min(_TABLE_PAIRS, 2 + len(tokens) // _CROP), 1))
        document = np.searchsorted(edges, places, side="right") - 1
        start, length = edges[document], np.diff(edges)[document]
        # Both crops stay in their document, going round its end. A short one gives its halves.
        size = np.minimum(_CROP, length // 2)
        gap = rng.integers(size, np.minimum(_FARTHEST, length - size), endpoint=True)
        crops = [tokens[start + (places + shift + np.arange(_CROP)) % length] for shift in (0, gap)]
        crops = [np.where(np.arange(_CROP) < size, one, specials.pad) for one in crops]
        first, second = vectors(np.vstack(crops)).chunk(2)
        return text_loss(first, second, recipe) + text_loss(second, first, recipe)

    return loss


def table_from_crops(
    data: Data, width: int, steps: int, recipe: Recipe, text_loss: TextLoss, seed: int
) -> Tensor:
    """Return a word table in which two crops that lie near each other have like vectors."""
    return fit_table(data, width, steps, _crop_loss(data, recipe, text_loss, seed), seed)


def table_from_targets(
    data: Data, given: TextTargets, steps: int, recipe: Recipe, text_loss: TextLoss, seed: int
) -> Tensor:
    """Return a word table that gives some texts their targets.

    A teacher has time for a small part of the text. Crops of all of it teach the rare words.
    """
    crops = _crop_loss(data, recipe, text_loss, seed)

    def loss(vectors: Embed, step: int) -> Tensor:
        rng = np.random.default_rng([seed, 5, step])
        chosen = rng.choice(given.trained, min(_TABLE_TEXTS, given.trained), replace=False)
        rows = augmented(data, given.texts, chosen, rng)
        distilled = text_loss(vectors(rows), given.targets[chosen], recipe)
        return (
            distilled + recipe.crop_weight * crops(vectors, step)
            if recipe.crop_weight
            else distilled
        )

    return fit_table(data, given.targets.shape[1], steps, loss, seed)


def _sizes(data: Data, recipe: Recipe, steps: int) -> tuple[int, int]:
    """Return the number of texts, and the table's steps, for a run of `steps`."""
    each = recipe.texts_per_chunk * data.chunks_per_step
    texts = max(each, round(steps * each / recipe.text_passes))
    return min(MOST_TEXTS, texts), min(MOST_TABLE_STEPS, 1 + int(recipe.table_steps * steps))


def make_lesson(
    data: Data,
    recipe: Recipe,
    text_loss: TextLoss,
    steps: int,
    *,
    width: int,
    seed: int,
    teacher: Teacher | None = None,
    kept: Callable[[Sequence[str]], Tensor] | None = None,
) -> TextTargets:
    """Return the texts and the table for a run of `steps`, with vectors of `width` dimensions.

    `kept` gives the vectors of a model that is to keep them; they are then the targets.
    """
    stream, (count, table_steps) = data.stream, _sizes(data, recipe, steps)
    texts = short_texts(data, count)
    clean, seen, held_out = np.setdiff1d(stream.held_out, list(data.leaked)), set(texts), {}
    for number, language in enumerate(stream.languages):
        own = short_texts(data, _HELD_OUT_TEXTS, clean[stream.language_of(clean) == number])
        held_out[language] = len(unseen := [text for text in own if text not in seen])
        texts += unseen
    if kept:
        return TextTargets(texts, kept(texts), held_out)
    if teacher is None:
        table = table_from_crops(data, width, table_steps, recipe, text_loss, seed)
        blocks = (texts[start : start + _SAMPLE] for start in range(0, len(texts), _SAMPLE))
        targets = torch.cat([embed(table, _encode(data, block)) for block in blocks])
        return TextTargets(texts, targets, held_out, table)
    made = TextTargets(texts, project(teacher.vectors(texts), width), held_out)
    if not recipe.word_table:
        return made
    table = table_from_targets(data, made, table_steps, recipe, text_loss, seed)
    return replace(made, table=table)


def random_targets(data: Data, width: int, count: int = _TABLE_TEXTS) -> TextTargets:
    """Return targets that teach nothing, and cost a step what real ones do."""
    texts, rng = short_texts(data, count), np.random.default_rng(0)
    targets, table = (
        normalize(torch.from_numpy(rng.standard_normal((rows, width), np.float32)))
        for rows in (len(texts), data.vocabulary.size)
    )
    return TextTargets(texts, targets, {}, table)


def seconds_for_targets(
    data: Data,
    recipe: Recipe,
    text_loss: TextLoss,
    *,
    width: int,
    teacher: Teacher | None = None,
    kept: Callable[[Sequence[str]], Tensor] | None = None,
) -> Callable[[int], float]:
    """Time the parts of `make_lesson`. Return its seconds by a run's steps, with nothing cached."""
    trial, clock = random_targets(data, width), []

    def timed(*given: Any) -> Tensor:
        clock.append(time.perf_counter())
        return text_loss(*given)

    started = time.perf_counter()
    if label := teacher.encode if teacher else kept:
        label(trial.texts)
    a_text = (time.perf_counter() - started) / len(trial.texts)
    if not label:
        table_from_crops(data, width, _TIMED_STEPS, recipe, timed, 0)
    elif teacher and recipe.word_table:
        table_from_targets(data, trial, _TIMED_STEPS, recipe, timed, 0)
    a_step = np.diff(clock[:: len(clock) // _TIMED_STEPS]).mean() if clock else 0.0
    return lambda steps: float(np.dot(_sizes(data, recipe, steps), [a_text, a_step]))


def text_vectors(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Return the mean of each text's last states, of unit length, as SentenceTransformer does."""
    # On texts of a few words, a CPU's fused attention takes longer than plain products.
    with sdpa_kernel(SDPBackend.MATH) if input_ids.is_cpu else nullcontext():
        states = model.base_model(input_ids=input_ids, attention_mask=attention_mask)[0].float()
    return normalize((states * attention_mask[..., None]).sum(1))


@torch.no_grad()
def embed_texts(model: Any, data: Data, texts: Sequence[str]) -> Tensor:
    """Return the texts' unit vectors by a model, which is left in evaluation mode."""
    model.eval()
    rows, parts = _encode(data, texts), []
    order = np.argsort([len(row) for row in rows], kind="stable")
    for chosen in np.array_split(order, -(-len(rows) // 64)):
        batch = pad_rows([rows[i] for i in chosen], data.vocabulary.specials.pad)
        parts.append(text_vectors(model, *(tensor.to(model.device) for tensor in batch)))
    return torch.cat(parts).cpu()[np.argsort(order)]
