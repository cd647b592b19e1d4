"""Train an adapter through a packed model, with the loop that all stages share."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.checkpoint import checkpoint

from nawah_lib.onebit.adapter import new_adapter, read_adapter, save_adapter
from nawah_lib.onebit.architecture import context_length
from nawah_lib.onebit.container import GGUFFile
from nawah_lib.onebit.data import Example, Examples, load_examples
from nawah_lib.onebit.layers import recompute_blocks, release_free_memory
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import remove
from nawah_lib.stages.lora_probe.settings import FinetuneSettings
from nawah_lib.training.blocked import IGNORE, block_rows, frozen_head_cross_entropy
from nawah_lib.training.checkpoints import find_checkpoint
from nawah_lib.training.devices import choose_device
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.loop import train
from nawah_lib.training.optimizers import adamw
from nawah_lib.training.schedules import warmup_hold_decay


class LoraJob(Job):
    """Next-token loss on examples, each seen once in every pass, in an order set by the seed."""

    def __init__(self, model: Any, examples: Examples, settings: FinetuneSettings) -> None:
        pairs = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = adamw(pairs, settings.peak_rate, weight_decay=0.0, betas=(0.9, 0.999))
        super().__init__(model, [optimizer], settings.steps, seed=settings.seed)
        self.decoder, self.head = model.model, model.lm_head
        self.examples, self.settings = examples, settings
        recompute_blocks(model)
        release_free_memory(model)

    def prepare(self, step: int) -> list[Batch]:
        size, pool = self.settings.micro_batch * self.settings.grad_accum, self.examples.train
        places = (divmod(place, len(pool)) for place in range(step * size, (step + 1) * size))
        return self._batches([pool[_order(self.seed, epoch, len(pool))[i]] for epoch, i in places])

    def _batches(self, examples: Sequence[Example]) -> list[Batch]:
        """Pad on the right, where a causal model needs no mask. Every token weighs the same."""
        total = sum(len(example.ids) - example.scored for example in examples)
        batches = []
        for start in range(0, len(examples), self.settings.micro_batch):
            part = examples[start : start + self.settings.micro_batch]
            ids = np.zeros((len(part), max(len(example.ids) for example in part)), np.int64)
            labels = np.full_like(ids, IGNORE)
            for row, (tokens, scored, _) in enumerate(part):
                ids[row, : len(tokens)], labels[row, scored : len(tokens)] = tokens, tokens[scored:]
            inputs, wanted = torch.tensor(ids[:, :-1]), torch.tensor(labels[:, 1:]).flatten()
            places = (wanted != IGNORE).nonzero()[:, 0]
            batches.append({"ids": inputs, "places": places, "labels": wanted[places], "of": total})
        return batches

    def loss(self, batch: Batch) -> torch.Tensor:
        hidden = self.decoder(batch["ids"]).last_hidden_state.flatten(0, 1)[batch["places"]]
        rows = block_rows(self.head.shape[0], self.device)
        if self.head.lora_a is None:
            return frozen_head_cross_entropy(hidden, self.head, batch["labels"], rows) / batch["of"]
        blocks = zip(hidden.split(rows), batch["labels"].split(rows), strict=True)
        parts = [checkpoint(self._block_loss, *block, use_reentrant=False) for block in blocks]
        return torch.stack(parts).sum() / batch["of"]

    def _block_loss(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.head(hidden), labels, reduction="sum")

    def rate(self, step: int) -> float:
        return warmup_hold_decay(step, self.steps, min(100, self.steps // 20), 0.5)

    def evaluate(self) -> list[dict[str, Any]]:
        loss = 0.0
        for batch in self._batches(self.examples.held_out):
            moved = {k: v.to(self.device) if torch.is_tensor(v) else v for k, v in batch.items()}
            loss += float(self.loss(moved))
        return [{"loss": loss, "tokens": batch["of"]}]

    def out_of_memory_advice(self) -> str:
        return "Lower micro_batch, seq_len or rank, or choose fewer targets."


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Finetuning:
    """A fine-tune whose inputs have all been read and checked, but whose model is not yet built."""

    def __init__(self, file: GGUFFile, data: Sequence[str], settings: FinetuneSettings) -> None:
        self.file, self.settings = file, settings
        self.device = choose_device(settings.device)
        if settings.seq_len > (longest := context_length(file)):
            raise InputError(
                f"Parameter seq_len is {settings.seq_len}, but {file.path} takes at most {longest}."
            )
        alpha = settings.alpha or 2 * settings.rank
        self._adapter = (
            read_adapter(settings.adapter, file)
            if settings.adapter
            else new_adapter(file, settings.targets, settings.rank, alpha, settings.seed)
        )
        self.vocabulary = Vocabulary(file)
        self.examples = load_examples(data, settings, self.vocabulary)
        self.prompts = self._prompts()

    def _prompts(self) -> list[tuple[str, list[int]]]:
        """Return what to generate from: the user's prompts, or else held-out openings."""
        words, openings = self.vocabulary, self.examples.openings
        chat = any(example.prompt is not None for example in self.examples.train)
        given = [(prompt, chat) for prompt in self.settings.prompts] or [
            (
                item.prompt or " ".join(words.decode(item.ids[:32].tolist()).split()[:4]),
                bool(item.prompt),
            )
            for item in openings
        ]
        template = self.settings.chat_template
        return [
            (text, words.encode_prompt(text, template) if asks else words.encode(text))
            for text, asks in given
            if text and self.settings.new_tokens
        ]

    def _generate(self, model: Any, when: str) -> list[str]:
        """Continue each prompt greedily, so that only the adapter explains a difference."""
        texts, eos = [], self.vocabulary.eos
        with Progress(f"Generating {when} training", len(self.prompts), "texts") as progress:
            for _, ids in self.prompts:
                start = torch.tensor([ids], device=self.device)
                whole = model.generate(
                    start,
                    attention_mask=torch.ones_like(start),
                    max_new_tokens=self.settings.new_tokens,
                    do_sample=False,
                    eos_token_id=eos,
                    pad_token_id=eos,
                )
                texts.append(self.vocabulary.decode(whole[0, len(ids) :].tolist()))
                progress.advance()
        return texts

    def run(self, out: Path, checkpoints: Path, identity: dict[str, Any]) -> dict[str, Any]:
        """Train, write the adapter and the CSVs into `out`, and return the metrics."""
        settings, examples = self.settings, self.examples
        model = build_model(self.file, self._adapter, self.device)
        del self._adapter  # The model has its own copy.
        job = LoraJob(model, examples, settings)
        parameters = sum(parameter.numel() for parameter in job.trainable.values())
        say(
            f"Training {len(job.trainable) // 2:,} pairs ({parameters:,} parameters) on "
            f"{len(examples.train):,} sequences; {len(examples.held_out):,} more are held out."
        )
        before = self._generate(model, "before")
        # force acts only now, when no input can stop the run. It spares this very run's progress.
        found = find_checkpoint(checkpoints, identity, force=True) if settings.force else None
        if found and int(found.name.removeprefix("step-")) == settings.steps:
            remove(checkpoints)
        history = train(
            job,
            checkpoints=checkpoints,
            identity=identity,
            save_steps=settings.save_steps,
            eval_steps=settings.eval_steps if examples.held_out else None,
            label="Fine-tuning",
        )
        job.optimizers.clear()
        after = self._generate(model, "after")
        save_adapter(model, out / "adapter.gguf")
        write_csv(out / "train.csv", history.rows(), history.COLUMNS)
        write_csv(out / "eval.csv", history.evaluations, ("step", "loss", "tokens"))
        samples = [
            {"prompt": prompt, "before": first, "after": last}
            for (prompt, _), first, last in zip(self.prompts, before, after, strict=True)
        ]
        write_csv(out / "samples.csv", samples, ("prompt", "before", "after"))
        losses = [row["loss"] for row in history.evaluations] or [None]
        return {
            "pairs": len(job.trainable) // 2,
            "trainable_parameters": parameters,
            "steps": len(history.steps),
            "training_seconds": history.seconds,
            "held_out_loss_before": losses[0],
            "held_out_loss_after": losses[-1],
            "samples": samples,
        }
