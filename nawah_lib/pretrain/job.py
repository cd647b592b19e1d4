"""Pretraining by any `Method`, as a job for the shared loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BertForMaskedLM

from nawah_lib.pretrain import checks, fused
from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.forward import QuickForward, evaluating, labelled, showing_attention
from nawah_lib.pretrain.head import HEAD, TextHead
from nawah_lib.pretrain.heldout import held_out_scores
from nawah_lib.pretrain.lesson import TextTargets
from nawah_lib.pretrain.memory import Memory
from nawah_lib.pretrain.method import Method, as_batch, masked_logits
from nawah_lib.pretrain.model import first_position, freeze_sinusoids, initialise, patches_of
from nawah_lib.pretrain.recipes import Phase, Recipe
from nawah_lib.pretrain.table import SpellingAdam
from nawah_lib.pretrain.text_objective import TextObjective
from nawah_lib.runs.files import write_json
from nawah_lib.training import world
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.devices import fixed_shapes, seeded
from nawah_lib.training.job import Batch, Job, Share, map_tensors, own_share

_BATCH_KEYS = ("input_ids", "position_ids", "labels")
_LONG_CHUNK = 1024  # From so many tokens, masking each chunk apart costs next to nothing more.
_MASKS = "masks.json"  # In a checkpoint; without it, the masks are of version 1.
_QUICK = "quick.json"  # In a checkpoint; without it, a model's own pass computes all logits.
_FUSING_DEVICES = ("cuda",)  # On a CPU the loss in blocks, which stay in the cache, is faster.


def mask_version(recipe: Recipe, length: int) -> int:
    """Return 1 if a new run masks a whole step at once, and 2 if it masks each chunk apart."""
    return recipe.mask_version or 1 + (length >= _LONG_CHUNK)


class PretrainJob(Job):
    """Trains `network`, a new model from `method.model`, on a stream of chunks.

    The default model and loss take the fused forward pass (`fused`). Anything else runs through
    its own `forward`, which `quick` speeds up unless the job is `plain`. `left_out` maps the parts
    of the recipe that cannot apply to the values used instead.
    A `memory` is trained with the model, and so are the texts of `add_texts`. Their vectors come
    from the `head`, or else from the layers.
    """

    def __init__(
        self,
        network: Any,
        data: Data,
        recipe: Recipe,
        method: Method,
        steps: int,
        *,
        seed: int,
        micro_batch: int,
        device: torch.device,
        bf16: bool = False,
        compiled: bool = False,
        cuda_graphs: bool = True,
        memory: Memory | None = None,
        head: TextHead | None = None,
        plain: bool = False,
    ) -> None:
        checks.check_model(network, data)
        self.network, self.data, self.method, self.memory = network, data, method, memory
        self.micro_batch, self.bf16, self.compiled = micro_batch, bf16, compiled
        self.texts: TextObjective | None = None
        self._own, self._plain, self._checked = set(method.own), plain, checks.Checked(method)
        stock = not (plain or self._own & {"model", "loss", "encoder"})
        stock = stock and isinstance(network, BertForMaskedLM) and not patches_of(network)
        self.fused = stock and fused.agrees_with_forward(network)
        self.leaves_parameters_unused = not self.fused or "step" in self._own
        # With many labels in a step, they alone cover most of the vocabulary.
        labels = recipe.mask_rate * data.chunks_per_step * data.stream.length
        self.can_sample = recipe.sampled_softmax_ids + labels < data.vocabulary.size / 2
        self.left_out = checks.left_out(recipe, network, self.encoder, self._own, bool(memory))
        self.recipe = recipe = replace(recipe, **self.left_out)
        self.mask_version = mask_version(recipe, data.stream.length)
        self._sampler, self._frozen_sinusoids = None, False
        if self.can_sample and recipe.sampled_softmax_fraction:
            self._sampler = fused.VocabularySampler(data.frequencies, recipe.sampled_softmax_ids)
        initialise(network, recipe, data)
        if memory:
            memory.attach(network, data, device)
        optimizers = self._checked.optimizers(network.to(device), recipe)
        for_texts = self._attach(head.to(device)) if head else []
        super().__init__(network, [*optimizers, *for_texts], steps, seed=seed)
        self.step_loss: Any = 0  # What `backward` has been given in this step
        self._step, self._sums = 0, dict[str, Tensor]()  # Of the means that a loss logs
        self._forward: Callable[..., Any] = fused.encode if self.fused else self._checked.loss
        self._whole_loss: Callable[..., Tensor] | None = None
        if compiled:  # torch keeps 8 graphs of a function, so a sweep's later jobs would get none.
            torch.compiler.reset()
        compiler = partial(torch.compile, dynamic=False if device.type == "cuda" else None)
        quick = not (self.fused or plain)
        self.quick = QuickForward(network, quick, compiler if compiled else None)
        if self._sampler and not (self.fused or self._reads_sampled_loss()):
            self._leave_sampling_out()
        if compiled and not self.quick.heads:
            self._forward = compiler(self._forward)
        static = self.fused and not (self.memory or self._sampler)
        if compiled and static and self.device.type in _FUSING_DEVICES:
            self.graphed, mode = cuda_graphs, "reduce-overhead" if cuda_graphs else None
            self._whole_loss = torch.compile(fused.summed_loss, dynamic=False, mode=mode)

    def _attach(self, head: TextHead) -> list[torch.optim.Optimizer]:
        """Make the head a part of the model, and return the optimisers that texts add."""
        setattr(self.network, HEAD, head)
        rate = self.recipe.learning_rate * self.recipe.embedding_rate_scale
        groups = [
            {"params": [head.log_weights], "lr": rate},
            {"params": [head.projection], "lr": self.recipe.learning_rate},
        ]
        added: list[torch.optim.Optimizer] = [torch.optim.Adam(groups, fused=True)]
        if (scale := self.recipe.spelling_rate_scale) and self.data.tokenizer_dir:
            words = self.network.get_input_embeddings().weight
            added.append(SpellingAdam(words, self.data, scale * rate))
        return added

    def _reads_sampled_loss(self) -> bool:
        """Try the method's loss on two short chunks, as the dry step does."""
        if not self.quick.heads or "loss" not in self._own:
            return self.quick.serves(self.network)
        ids = np.resize(self.data.batch(0)[:2, :128], (2, min(128, self.data.stream.length)))
        labels = np.where(np.arange(ids.shape[1]) % 4 == 1, ids, IGNORE)
        batch = self.to_device(self._own_batch(ids, labels, labels, ids.shape[1]))
        loss = partial(self._checked.loss, self.network, {n: batch[n] for n in _BATCH_KEYS})
        with seeded(0), evaluating(self.network), torch.enable_grad():
            return self.quick.reads_the_loss(loss, batch)

    def _leave_sampling_out(self) -> None:
        self._sampler, self.left_out["sampled_softmax_fraction"] = None, 0.0
        self.recipe = replace(self.recipe, **self.left_out)

    @property
    def encoder(self) -> Any:
        """The module that is saved and scored."""
        return self._checked.encoder(self.network)

    @property
    def has_masked_head(self) -> bool:
        """Whether the encoder has a masked head that this job trains."""
        return bool(self.recipe.masked_weight) and self.encoder.get_output_embeddings() is not None

    def add_texts(self, targets: TextTargets, keeps: bool = False) -> None:
        """Also train on texts, from the first step. `TextObjective` explains `keeps`."""
        self.texts = TextObjective(self.network, self.data, self.recipe, targets, keeps)
        self.leaves_parameters_unused = True

    # The step

    def step(self, step: int) -> dict[str, Any]:
        self.step_loss = 0
        self.reseed(step, 0, 1)
        numbers = (self._checked if "step" in self._own else self.method).step(self, step)
        if self.memory:
            self.memory.update(step, self.recipe.learning_rate * self.multiplier)
        return {"loss": self.step_loss, **self._logged_means(), **numbers}

    def _logged_means(self) -> dict[str, Tensor]:
        totals: dict[str, Any] = {}
        if shared := "loss" in self._own and world.size() > 1:  # One may have had no labels.
            self._sums = {name: pair.cpu() for name, pair in self._sums.items()}
        for sums in world.gather(self._sums) if shared else [self._sums]:
            for name, pair in sums.items():
                totals[name] = totals.get(name, 0) + pair
        return {name: total / count for name, (total, count) in totals.items()}

    def rate(self, step: int) -> float:
        schedule = self._checked.schedule if self.method.schedule else self.recipe.rate_at
        return schedule(step, self.steps)

    def phase(self, step: int) -> Phase:
        """Return what kind of step this is."""
        return self.recipe.phase_at(step, self.steps, self.data.stream.length)

    def batches(self, step: int, tokens: Ids | None = None) -> Iterator[Batch]:
        """Yield a step's micro-batches. `tokens` [chunks, length] replace `data.batch(step)`."""
        self._step, self._sums = step, {}
        self._frozen_sinusoids = step < int(self.recipe.frozen_sinusoids_fraction * self.steps)
        if tokens is None:
            return super().batches(step)
        tokens = checks.step_tokens(tokens, self.data)
        return self._each(step, own_share(self.prepare(step, tokens)))

    def backward(self, loss: Tensor) -> Tensor:
        loss = super().backward(loss)
        self.step_loss = self.step_loss + loss
        if self._frozen_sinusoids and not self.accumulating:
            freeze_sinusoids(self.network, self.recipe.sinusoids)
        return loss

    # Its micro-batches

    def prepare(self, step: int, tokens: Ids | None = None) -> list[Batch]:
        """Return the micro-batches of masked chunks, and after them those of texts."""
        tokens = self.data.batch(step) if tokens is None else tokens
        batches = self._masked_batches(step, tokens) if self.recipe.masked_weight else []
        if not self.texts:
            return batches
        # Each text is told from all the others, so every process takes them all.
        weight = self.recipe.text_weight / world.size()
        return batches + [self.texts.batch(step, self.seed) | {"weight": weight}] * world.size()

    def _masked_batches(self, step: int, tokens: Ids) -> list[Batch]:
        phase, rng = self.phase(step), np.random.default_rng([self.seed, 1, step])
        if self.mask_version == 1:
            corrupted, labels = self._mask(step, tokens, rng)
        else:
            corrupted, labels = self._mask_rows(step, tokens, range(len(tokens)))
        count, places = int((labels != IGNORE).sum()), labels
        if "mask" in self._own and not self._plain:
            checks.require_labels(count)
        common: Batch = {"weight": 1 / max(1, count)}
        if phase.sampled and self._sampler:
            candidates, shifts, places = self._sampler.draw(labels, rng)
            common["candidates"], common["shifts"] = map(torch.from_numpy, (candidates, shifts))
        batches = [one | common for one in self._micro_batches(phase, corrupted, labels, places)]
        return self.memory.fetch(step, batches) if self.memory else batches

    def _mask(self, step: int, tokens: Ids, rng: np.random.Generator) -> tuple[Ids, Ids]:
        given = tokens, self.phase(step).mask_rate, self.data.vocabulary, rng
        if "mask" in self._own:
            return self._checked.mask(*given, step, whole=False)
        return self.method.mask(*given)

    def _mask_rows(self, step: int, tokens: Ids, rows: Iterable[int]) -> tuple[Ids, Ids]:
        """Mask some rows of a step, each from a generator of its own."""
        parts = [
            self._mask(step, chunk, np.random.default_rng([self.seed, 1, step, row + 1]))
            for chunk, row in zip(tokens[:, None], rows, strict=True)
        ]
        corrupted, labels = map(np.concatenate, zip(*parts, strict=True))
        return corrupted, labels

    def _micro_batches(self, phase: Phase, corrupted: Ids, labels: Ids, places: Ids) -> list[Batch]:
        """`places` are the labels' own among the candidates of a sampled softmax."""
        length = corrupted.shape[1]
        shape = (-1, self.micro_batch * phase.pieces, length // phase.pieces)
        parts = zip(*(one.reshape(shape) for one in (corrupted, labels, places)), strict=True)
        if not self.fused:
            return [self._own_batch(ids, own, at, length) for ids, own, at in parts]
        rate = phase.mask_rate if self.device.type == "cuda" or self.compiled else None
        return [
            fused.gather_labels(ids, at, rate) | {"pieces": phase.pieces} for ids, _, at in parts
        ]

    def _own_batch(self, ids: Ids, labels: Ids, places: Ids, length: int) -> Batch:
        # The pieces of a chunk keep their positions in it.
        positions = first_position(self.network) + np.arange(ids.size).reshape(ids.shape) % length
        batch, picked = as_batch(ids, labels, positions), labelled(torch.from_numpy(places))
        batch["ids"] = batch["input_ids"]
        return batch | {"rows": picked["rows"], "places": picked["labels"]}

    @property
    def _divides_work(self) -> bool:
        """Whether each process may mask and score its own chunks, and pass over the others'."""
        return world.size() > 1 and type(self) is PretrainJob and not (self.texts or self.memory)

    def prepare_share(self, step: int) -> Share:
        phase, size = self.phase(step), self.data.chunks_per_step
        if not self._divides_work or self.mask_version == 1 or (phase.sampled and self._sampler):
            return super().prepare_share(step)
        places = world.share(size // self.micro_batch)
        rows = np.arange(size).reshape(-1, self.micro_batch)[places].ravel()
        tokens = self.data.stream.read(self.data.stream.chunks_of(step, size)[rows])
        corrupted, labels = self._mask_rows(step, self.data.checked(tokens), rows)
        return dict(zip(places, self._micro_batches(phase, corrupted, labels, labels), strict=True))

    def complete(self, share: Share) -> None:
        if "weight" not in share[min(share)]:  # It is one over the labels of all processes.
            own = sum(int((batch["labels"] != IGNORE).sum()) for batch in share.values())
            count = torch.full((), own, dtype=torch.float64, device=self.device)
            torch.distributed.all_reduce(count)
            if "mask" in self._own:
                checks.require_labels(int(count))
            for batch in share.values():
                batch["weight"] = count.clamp(min=1).reciprocal().float()

    # Their loss

    def loss(self, batch: Batch) -> Tensor:
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)
        if self.texts and "texts" in batch:
            with autocast:
                vectors = self.texts.vectors(batch)
            return batch["weight"] * self.texts.loss(vectors, batch, self.method.text_loss)
        with autocast, fixed_shapes():
            total = self._fused_sum(batch) if self.fused else self._own_sum(batch)
        loss = total * batch["weight"]
        return self.recipe.masked_weight * loss if self.texts else loss

    def _own_sum(self, batch: Batch) -> Tensor:
        count = len(batch["rows"])
        with self.memory.passing_rows(self.network, batch) if self.memory else nullcontext():
            if not count:  # A mean over no labels is NaN; other processes await ours.
                return 0 * next(iter(self.trainable.values())).sum()
            with self.quick.running(batch):
                means = self._forward(self.network, {n: batch[n] for n in _BATCH_KEYS}, self._step)
        for name in (name for name in means if name != "loss"):
            mean = torch.as_tensor(means[name], dtype=torch.float64, device=self.device)
            self._sums[name] = self._sums.get(name, 0) + count * torch.stack([mean, mean**0])
        return means["loss"].float() * count

    def _fused_sum(self, batch: Batch) -> Tensor:
        if "step" in self._own:
            checks.refuse_hooks(self.network)
        if self._whole_loss and self.network.training:
            arrays = (batch[name] for name in ("ids", "positions", "rows", "labels"))
            return self._whole_loss(self.network, *arrays, batch["pieces"])
        output = self.network.cls.predictions.decoder
        return fused.output_loss(output, self.predictions(batch), batch)

    def predictions(self, batch: Batch) -> Tensor:
        """Return, by the fused pass, the states that the output layer reads at the labels."""
        encode = self._forward if self.network.training else fused.encode
        inject = self.memory.injector(batch) if self.memory else None
        given = batch["ids"], batch["positions"], batch.get("pieces", 1)
        return fused.head_inputs(self.network, encode(self.network, *given, inject), batch["rows"])

    # Evaluation

    def logits(self, corrupted: Ids, labels: Ids) -> Tensor:
        """Return float32 logits at the labelled positions, in reading order.

        They are the encoder's, or the model's if the encoder has no masked head.
        """
        if not self.fused:
            model = self.encoder if self.has_masked_head else self.network
            ids, truth = (torch.from_numpy(one).to(self.device) for one in (corrupted, labels))
            if not self.quick.serves(model):
                return model(input_ids=ids).logits[truth != IGNORE].float()
            with self.quick.running():
                return masked_logits(model, {"input_ids": ids, "labels": truth})
        batch = map_tensors(fused.gather_labels(corrupted, labels), lambda t: t.to(self.device))
        return self.network.cls.predictions.decoder(self.predictions(batch))

    def evaluate(self) -> list[dict[str, Any]]:
        rows = held_out_scores(self.logits, self.data, self.device)
        if not self.texts:
            return rows
        similarity = self.texts.similarity()
        return [row | {"similarity": similarity.get(row["language"])} for row in rows]

    def evaluate_together(self) -> list[dict[str, Any]]:
        if self._divides_work:
            data = replace(self.data, leaked=world.broadcast(self.data.leaked))
            rows = held_out_scores(self.logits, data, self.device, together=True)
        else:
            rows = super().evaluate_together()
        if world.rank() or not self.method.evaluate:
            return rows
        with seeded(self.seed), showing_attention(self.network):
            return self._checked.evaluate(self.network, self.steps_done, rows)

    # Saving

    def buffers(self) -> dict[str, Tensor]:
        frozen = {name: p for name, p in self.model.named_parameters() if not p.requires_grad}
        return {**dict(self.model.named_buffers()), **frozen}

    def save_extra(self, folder: Path) -> None:
        if self.mask_version > 1:
            write_json(folder / _MASKS, {"mask_version": self.mask_version})
        if self.quick.on:
            write_json(folder / _QUICK, {"quick": True})
        if self.memory:
            self.memory.store.write(folder)

    def load_extra(self, folder: Path) -> None:
        if not (self.recipe.mask_version or (folder / _MASKS).exists()):
            self.mask_version = 1  # A run resumes with the masks that it began with.
        if self.quick.on and not (folder / _QUICK).exists():  # And with its forward pass
            self.quick.turn_off()
            if self._sampler:
                self._leave_sampling_out()
        if self.memory:
            self.memory.store.load(folder)

    def out_of_memory_advice(self) -> str:
        return (
            f"Lower micro_batch from {self.micro_batch}, with grad_accum 0, and the run resumes "
            "from its last checkpoint. Or else lower seq_len, hidden_size or num_layers."
        )
