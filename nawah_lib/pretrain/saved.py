"""A trained model's folder: write it with its tokenizer, load it again, and try it on sentences."""

import json
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM

from nawah_lib.ngram.model import attach_saved_memory, load_memory_model, write_memory_model
from nawah_lib.pretrain.head import HEAD, has_text_vectors
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.start import beside_the_layers, copy_sentence_modules, start_tokenizer
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import write_json
from nawah_lib.runs.privacy import public
from nawah_lib.tokenizer.folder import (
    save_auto_tokenizer,
    save_tokenizer,
    special_tokens,
    tokenizer_fingerprint,
)
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.devices import seeded
from nawah_lib.training.models import (
    FINGERPRINT_KEY,
    LINEAGE_KEY,
    MASKED_HEAD_KEY,
    VECTORS_KEY,
    quietly,
)
from nawah_lib.training.vectors import read_modules

_TOKENIZER_CONFIG = "tokenizer_config.json"
FILL_COLUMNS = ("language", "text", "hidden", "guesses", "first_guess_probability")
# (before, the word to hide, after). Other languages get a piece of their own held-out text.
_SENTENCES = {
    "ar": [
        ("تقع المدينة", " في", " شمال البلاد على ساحل البحر."),
        ("فاز الفريق ببطولة كرة", " القدم", " في العام الماضي."),
    ],
    "en": [
        ("The city is one", " of", " the oldest in the world."),
        ("The team won the game for the first", " time", " in ten years."),
    ],
}


def _lineage(job: PretrainJob, start: str, teacher: str, first_step: int) -> list[str]:
    """Return a sentence for each run that made this model, the earliest first."""
    languages = " and ".join(map(language_name, job.data.stream.languages))
    sources = ["translations"] * bool(job.texts and job.texts.given.pairs)
    if teacher or has_text_vectors(job.network):
        sources.append(f"the teacher {public(teacher)}" if teacher else "that model's own")
    source = " and ".join(sources) or "neighbouring crops of the same text"
    goal = "masked tokens" if job.has_masked_head else "what its author's own loss asks"
    goals = [f"to predict {goal}"] * bool(job.recipe.masked_weight)
    goals += [f"to learn text vectors from {source}"] * bool(job.recipe.text_weight)
    origin = f"Continued from {public(start)}" if start else "Trained from scratch"
    origin += f" at its step {first_step:,}" * bool(first_step)
    return [
        *getattr(job.network.config, LINEAGE_KEY, []),
        f"{origin}, for {job.steps - first_step:,} steps on {languages} text, "
        f"{' and '.join(goals)}.",
    ]


def save_model(
    job: PretrainJob, folder: Path, start: str = "", teacher: str = "", first_step: int = 0
) -> None:
    """Write the model and its tokenizer. `start` and `teacher` name the models that it came of."""
    data, source, network = job.data, str(job.data.tokenizer_dir), job.encoder
    lineage = _lineage(job, start, teacher, first_step)
    # It is saved as modules of its own, and the model must be a stock one.
    if head := getattr(job.network, HEAD, None):
        delattr(job.network, HEAD)
    pooler, dropped = beside_the_layers(start) if start else ({}, [])
    if pooler and job.memory:
        dropped.append("pooler")
    if start and teacher and not head:  # The teacher's vectors have replaced those of its modules.
        dropped += [one["path"] for one in read_modules(start)[1:]]
    if dropped:
        warn(remark := f"These parts of {public(start)} are left out: {', '.join(dropped)}.")
        lineage[-1] += f" {remark}"
    # The user's function may give one config to many models.
    network.config = network.base_model.config = deepcopy(network.config)
    network.config.update({FINGERPRINT_KEY: tokenizer_fingerprint(source), LINEAGE_KEY: lineage})
    trained = {VECTORS_KEY: job.recipe.text_weight > 0, MASKED_HEAD_KEY: job.has_masked_head}
    network.config.update(trained)
    with quietly():
        if job.memory:
            write_memory_model(network, data.tokenizer, folder)
        else:  # transformers refuses weights that are shared without its knowing: copy those.
            kept = network if job.recipe.masked_weight else network.base_model  # No untrained head
            tied = {*kept.all_tied_weights_keys, *kept.all_tied_weights_keys.values()}
            weights = {n: t if n in tied else t.clone() for n, t in kept.state_dict().items()}
            prefix = "" if kept is kept.base_model else f"{kept.base_model_prefix}."
            weights = {prefix + name: tensor for name, tensor in pooler.items()} | weights
            kept.save_pretrained(folder, state_dict=weights)
    if head:
        head.save(folder, data.vocabulary.tokens)
    elif start and not teacher:
        copy_sentence_modules(start, folder)
    if start and (tokenizer := start_tokenizer(start)):
        tokenizer.model_max_length = max(tokenizer.model_max_length, data.stream.length)
        save_auto_tokenizer(tokenizer, folder)
    else:  # Positions past seq_len were never trained, so `truncation=True` stops there.
        specials = special_tokens(source, data.tokenizer)
        save_tokenizer(data.tokenizer, folder, specials, model_max_length=data.stream.length)
    # A fill-mask pipeline draws any missing head at random, but refuses to run with no mask token.
    # The token stays in the vocabulary, where `special_ids` knows it by its usual names.
    mask, path = data.vocabulary.tokens[data.vocabulary.specials.mask], folder / _TOKENIZER_CONFIG
    named = mask if job.recipe.masked_weight or mask not in ("<mask>", "[MASK]") else None
    write_json(path, json.loads(path.read_bytes()) | {"mask_token": named})


def load_model(folder: Path, build: Callable[[], Any] | None = None, seed: int = 0) -> Any:
    """Load a saved model: into one from `build`, or else as the class that transformers has.

    With the run's `seed`, what `build` draws and no file holds comes out as it was in training.
    """
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    has_memory = "ngram_orders" in config
    if build is None:
        auto = AutoModelForMaskedLM if config.get(MASKED_HEAD_KEY, True) else AutoModel
        load = load_memory_model if has_memory else auto.from_pretrained
        with quietly():
            return load(folder)
    with seeded(seed):
        model, weights = build().eval(), load_file(folder / "model.safetensors")
    if not any(name.startswith(f"{model.base_model_prefix}.") for name in weights):
        model = model.base_model  # It was saved without its head.
    tensors = model.state_dict()
    loaded = {tensors[name].data_ptr() for name in tensors.keys() & weights.keys()}
    if missing := [name for name, tensor in tensors.items() if tensor.data_ptr() not in loaded]:
        raise InputError(f"{folder} has no {missing[0]}: it was saved from another model.")
    model.load_state_dict(weights, strict=False)  # Tied weights are stored once.
    if has_memory:
        model.config.update({k: v for k, v in config.items() if k.startswith("ngram_")})
        attach_saved_memory(model, folder)
    return model


@torch.no_grad()
def loads_as_stock(job: PretrainJob, folder: Path) -> bool:
    """Tell whether transformers' own class, given the saved weights, predicts as the job does."""
    # On the job's own device, since a GPU's products round far more than the tolerance.
    ids, device = job.data.batch(0)[:1], "cpu" if job.memory else job.device
    try:
        stock = load_model(folder).to(device)(torch.from_numpy(ids).to(device))[0][0].cpu()
    except (AttributeError, RuntimeError, ValueError):  # Another class, or other shapes
        return False
    if not job.has_masked_head:
        states = job.encoder.base_model(torch.from_numpy(ids).to(device))[0][0]
        return torch.allclose(stock, states.cpu(), atol=1e-3)
    return torch.allclose(stock, job.logits(ids, ids).cpu(), atol=1e-3)


@torch.no_grad()
def fill_examples(job: PretrainJob) -> list[dict[str, Any]]:
    """Hide one token in a few sentences of each language, and return the model's five guesses."""
    data, specials = job.data, job.data.vocabulary.specials
    tokenizer, rows = data.tokenizer, []
    for language in data.stream.languages if job.has_masked_head else ():
        gaps = []
        for parts in _SENTENCES.get(language, []):
            before, word, after = (tokenizer.encode(p, add_special_tokens=False).ids for p in parts)
            gaps.append(([specials.bos, *before, *word, *after, specials.eos], 1 + len(before)))
        if not gaps and (chunk := data.example(language)) is not None:
            gaps.append((chunk.tolist(), len(chunk) // 2))
        for tokens, place in gaps:
            ids, labels = np.array([tokens]), np.full((1, len(tokens)), IGNORE)
            labels[0, place], ids[0, place] = tokens[place], specials.mask
            best = job.logits(ids, labels)[0].softmax(0).topk(5)
            words = [tokenizer.decode([one]) for one in (tokens[place], *best.indices.tolist())]
            text = f"{tokenizer.decode(tokens[:place])} ___{tokenizer.decode(tokens[place + 1 :])}"
            guesses = " | ".join(word.strip() or repr(word) for word in words[1:])
            values = language, text, words[0].strip(), guesses, round(best.values[0].item(), 4)
            rows.append(dict(zip(FILL_COLUMNS, values, strict=True)))
    return rows
