"""Which way of reading long texts does best on dev data? A tiny BERT is trained from scratch."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from benchmarks.harness import Row, report
from nawah_lib.evaluate import DownstreamSettings, finetune
from nawah_lib.evaluate.calibration import calibrate
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.windows import Array, Windowing, fragments

WIDTH, LENGTH, ROWS = 32, 48, 1200
Around = Callable[[Any], list[str]]  # A text's label -> the texts to put around it


def read(data: str, name: str) -> pd.DataFrame:
    return pd.read_csv(Path(data, f"{name}.tsv"), sep="\t", quoting=3)


def tasks(data: str, split: str) -> dict[str, tuple[Any, Any, Around]]:
    """Return each task's short texts, their labels, and what surrounds one in a long text."""
    rules, random = read(data, f"tasks/rules-en-{split}"), Random(0)
    requests = read(data, f"intents/massive-en-{split}").sample(ROWS, random_state=0)
    texts, topics = list(requests.text), requests.label.str.split("_").str[0]
    alike = requests.text.groupby(topics).agg(list)
    prose = list(read(data, f"tasks/sib200-en-{split}").text)

    def guard(words: str) -> tuple[Any, Any, Around]:
        own = rules[rules.text_pair.str.contains(words)]
        found = own.text_pair.str.startswith("Accept") == (own.label == "pass")
        return own.text, found, lambda _: random.choices(list(own.text[~found]), k=12)

    def mixed(topic: str) -> list[str]:
        return [random.choice(alike[topic] if random.random() < 0.4 else texts) for _ in range(12)]

    return {
        "one request names a date": guard("day|date"),
        "one request names a time": guard("time|hour"),
        "one request names a place": guard("place|location"),
        "one request among prose": (texts, topics, lambda _: random.choices(prose, k=3)),
        "a topic throughout": (texts, topics, mixed),
    }


def lengthened(texts: Any, labels: Any, around: Around) -> list[str]:
    random, found = Random(0), []
    for text, label in zip(texts, labels, strict=True):
        parts = around(label)
        parts.insert(random.randint(0, len(parts)), text)
        found.append(" ".join(parts))
    return found


def tiny_backbone(data: str, folder: str) -> Backbone:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [read(data, f"{n}-en-train").text for n in ("intents/massive", "tasks/sib200")]
    trainer = trainers.BpeTrainer(
        vocab_size=4000, special_tokens=["<pad>", "<unk>"], show_progress=False
    )
    tokenizer.train_from_iterator(pd.concat(texts), trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=4000, num_hidden_layers=1, **shape)).save_pretrained(folder)
    return Backbone(folder, LENGTH, torch.device("cpu"))


def scores(
    backbone: Backbone, train: list[str], labels: Any, short: Any, long: Any
) -> dict[str, float]:
    """Fine-tune once, and return the dev accuracy of each way to read the long texts.

    `short` and `long` are dev texts with their labels. The short ones calibrate the model.
    """
    names, targets = np.unique(labels, return_inverse=True)
    splitter, temperature = backbone.splitter(), 1.0
    how = Windowing.fitting(LENGTH, [list(map(len, own)) for own in splitter.sides(train)])
    head = Linear(np.zeros((len(names), WIDTH)), np.zeros(len(names)))
    model = finetune.LinearClassifier(backbone.build(), head)
    settings, examples = DownstreamSettings(epochs=8, noise=0), backbone.windows(train, how=how)
    finetune.fine_tune(model, backbone, examples, targets, settings, learning_rate=2e-3, seed=0)

    def whole(texts: Any, way: Windowing) -> Array:
        own = backbone.windows(list(texts), how=way)
        logits = backbone.apply(model, [window for one in own for window in one]) / temperature
        return np.stack([*map(way.combined, np.split(logits, np.cumsum([*map(len, own)])[:-1]))])

    def first(texts: list[str], way: Windowing | None = None) -> Array:
        return backbone.apply(model, [own[0] for own in backbone.windows(texts, how=way)])

    temperature = calibrate(whole(short[0], how), names.searchsorted(short[1])).temperature
    ours = replace(how, combine="adaptive").with_ordinary(first(fragments(train), how), targets)
    ways = {
        "ours": ours,
        "the most confident window": replace(how, combine="surest"),
        "the mean of the windows": how,
        "windows of max_length": replace(ours, longest=LENGTH, length=LENGTH, overlap=LENGTH // 2),
    }
    found = {name: whole(long[0], way) for name, way in ways.items()}
    found["truncation"] = first(long[0])
    return {name: 100 * np.mean(names[own.argmax(1)] == long[1]) for name, own in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds tasks/ and intents/")
    data, rows = parser.parse_args().data, []
    method = (
        f"Dev accuracy of one seed, on up to 400 texts of about 100 tokens, made of English "
        f"requests. A BERT {WIDTH} wide with one layer learns about {ROWS:,} short ones from "
        f"scratch, at a max_length of {LENGTH}. Such dev texts chose the default."
    )
    with TemporaryDirectory() as folder:
        backbone, held = tiny_backbone(data, folder), tasks(data, "dev")
        for name, (texts, labels, _) in tasks(data, "train").items():
            long = lengthened(*held[name])[:400], np.asarray(held[name][1])[:400]
            found = scores(backbone, list(texts), labels, held[name], long)
            ours = found.pop("ours")
            rows += [
                Row(f"Long texts: {name}", "%", ours, *baseline, method)
                for baseline in found.items()
            ]
    report("windows", rows)


if __name__ == "__main__":
    main()
