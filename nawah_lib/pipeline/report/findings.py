"""What a run found, for a reader without Python: a summary, and an answer for each stage."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

from nawah_lib.pipeline.executed import Status, remembered
from nawah_lib.runs.display import duration, listed
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import portable
from nawah_lib.runs.manifest import Manifest, damaged_outputs, is_sample, makers

SAMPLE = (
    "The text is Nawah's toy sample, which is tiny and model-written. These numbers show that "
    "the pipeline works, and nothing about quality on real text."
)
SAMPLE_TASK = "The task is from Nawah's toy sample: it is model-written and model-labelled."
RANDOM_WEIGHTS = (
    "The model is a stand-in with random weights, which knows no language. It shows that the "
    "method works, and nothing about a real model's quality."
)
_TEXT_INPUT = re.compile(r"corpus .+|.+ bins|bins .+|dict|train_data")
_DATASETS = {  # Those of the profiles
    "wikimedia/wikipedia": "Wikipedia",
    "HuggingFaceFW/fineweb-2": "FineWeb2",
    "HuggingFaceFW/fineweb-edu": "FineWeb-Edu",
}
_MOST_NAMES = 4


def _stages(name: str) -> Any:
    """Import a stage's function when a report needs it, since that takes pandas and more."""
    return resolve_name(f"nawah_lib.stages.{name}")


@dataclass(frozen=True)
class Story:
    """How a stage is told."""

    title: str
    question: str
    terms: str  # What a reader must know to follow the answer
    table: str  # The answer rests on this output
    answer: Callable[[Manifest], str]
    captions: Mapping[str, str]  # Of its figures, the chief one first


STORIES = {
    "01_tokenizer": Story(
        "The tokenizer",
        "How many tokens does a word of each language cost?",
        "A tokenizer cuts text into tokens, the pieces that a model reads. With fewer tokens a "
        "word, more text fits in the same time. Ranges in brackets are 95% intervals.",
        "fertility.csv",
        lambda run: _stages("tokenizer.results:conclusion")(run.table("fertility"), run.metrics),
        {"fertility": "Tokens a word on held-out text, for each tokenizer. Lower is better."},
    ),
    "02_bins": Story(
        "The corpus as tokens",
        "What is in each language's corpus?",
        "The documents are turned into tokens and stored for training.",
        "bins.csv",
        lambda run: _stages("bins.stage:conclusion")(run.table("bins")),
        {"corpus": "How long the documents are, and how common unusual characters are."},
    ),
    "03_split": Story(
        "Shards",
        "Are the shards even, and do they hold just what the whole did?",
        "The stored tokens are cut into files, or shards, for the Megatron trainer.",
        "shards.csv",
        lambda run: _stages("split.stage:conclusion")(run),
        {"shards": "The tokens in each shard, beside their mean."},
    ),
    "04_pretrain": Story(
        "Pretraining",
        "What does the model learn, and does it beat simpler methods on labelled tasks?",
        "Held-out loss is the model's error on text that it never trained on; lower is better. On "
        "a task, the fine-tune trains the whole model on the labels, and the probe only a linear "
        "layer on top. TF-IDF is a baseline with no neural model: a linear classifier on counts "
        "of words and letters. Ranges in brackets are 95% intervals.",
        "train.csv",
        lambda run: _stages("pretrain.results:conclusion")(run),
        {
            "downstream": "Each method's score on each test, with its 95% interval. Further "
            "right is better.",
            "loss": "How the scores moved in training, on the training text and on held-out text.",
        },
    ),
    "05_ngram": Story(
        "An n-gram memory",
        "Does a small model learn better if it can look up the last few tokens in a table?",
        "Such a model is set against two controls: one with no memory, and one whose table has a "
        "single row. A masked model fills gaps, and a causal one guesses the next token.",
        "ablation.csv",
        lambda run: (
            run.metrics["conclusion"]
            if "leaked_share" in run.metrics
            else "No verdict: the held-out text was not searched for leaks."
        ),
        {
            "ablation": "Held-out loss with the memory and with each control. Lower is better.",
            "collisions": "The share of n-grams that share a row, by the table's size.",
            "gates": "How far the model lets the memory in, at each token of a sentence.",
        },
    ),
    "06_lora_probe": Story(
        "Fine-tuning a packed model",
        "Can a quantised model be fine-tuned without unpacking its weights?",
        "LoRA leaves the weights as they are, and trains small pairs of matrices beside them. A "
        "probe checks that the training signal, the gradient, passes through every block.",
        "gradients.csv",
        lambda run: _stages("lora_probe.results:conclusion")(run),
        {
            "memory": "The memory that the weights take, packed and unpacked.",
            "loss": "The loss at each step of fine-tuning. Lower is better.",
            "gradients": "The size of the gradient at each block, on its way back.",
        },
    ),
    "07_tables": Story(
        "Tokenizers that follow morphemes",
        "Can a tokenizer be steered to cut words where their parts meet, and what does that cost?",
        "α is the strength of the steering, from 0 to 1, and inverted steers the other way. "
        "Boundary F1, from 0 to 1, is how well the cuts match those of a labelled list of words.",
        "boundaries.csv",
        lambda run: "\n".join(run.metrics["conclusion"]),
        {
            "alignment": "What α does to the cuts, to the tokens a word and to the vocabulary.",
            "languages": "The same for each language's labelled words.",
        },
    ),
}


@dataclass(frozen=True)
class Finding:
    """One finished stage, as a report tells it."""

    story: Story
    answer: list[str]  # Empty if the tables that it rests on are not as the stage left them
    caveats: list[str]
    figures: list[tuple[str, bytes]]  # Each one's caption and PNG


def finding(manifest: Manifest) -> Finding:
    """Return what a stage found."""
    story = STORIES[manifest.stage]
    answer = _told(manifest, "answer", story.answer) if _is_whole(manifest) else ""
    paths = [manifest.folder / name for name in manifest.outputs if "/" not in name]
    pngs = {path.stem: path for path in paths if path.suffix == ".png" and path.is_file()}
    captions = {**story.captions, **{name: name for name in pngs if name not in story.captions}}
    figures = [(text, pngs[name].read_bytes()) for name, text in captions.items() if name in pngs]
    return Finding(story, [*filter(None, answer.splitlines())], [*caveats(manifest)], figures)


def _told(manifest: Manifest, name: str, tell: Callable[[Manifest], str]) -> str:
    source = [manifest.outputs, manifest.settings, manifest.functions, portable(manifest.folder)]
    return remembered(manifest.folder, name, source, lambda: tell(manifest))


def _is_whole(manifest: Manifest) -> bool:
    tables = {name: manifest.outputs[name] for name in manifest.outputs if name.endswith(".csv")}
    only_tables = replace(manifest, outputs=tables)
    return STORIES[manifest.stage].table in tables and not damaged_outputs(only_tables)


def caveats(manifest: Manifest) -> Iterator[str]:
    """Yield a warning for each toy that a stage's numbers rest on."""
    if any(map(is_sample, texts(manifest))):
        yield SAMPLE
    if is_sample(manifest.inputs.get("tasks", {"patterns": []})):
        yield SAMPLE_TASK
    if manifest.metrics.get("stand_in"):
        yield RANDOM_WEIGHTS


def texts(manifest: Manifest) -> Iterator[Mapping[str, Any]]:
    """Yield the recorded inputs from which a stage's text first came, through those before it."""
    for name in filter(_TEXT_INPUT.fullmatch, manifest.inputs):
        if before := makers(manifest, name):
            yield from (one for maker in before for one in texts(maker))
        else:
            yield manifest.inputs[name]


def _source(manifest: Manifest) -> str:
    names = []
    for described in texts(manifest):
        for pattern in described["patterns"]:
            known = (name for key, name in _DATASETS.items() if f"datasets/{key}" in pattern)
            names.append("Nawah's toy sample" if is_sample(described) else next(known, pattern))
    return _some(list(dict.fromkeys(names)), "other files")


def _some(names: Sequence[str], others: str) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} {others}"]
    return listed(names)


def summary(stages: Sequence[Status]) -> list[str]:
    """Say what was trained, how large, on which text, and how it stands against the baselines."""
    done = {one.stage: one.manifest for one in stages if one.manifest and _is_whole(one.manifest)}
    stale = {one.stage for one in stages if one.state == "stale"}

    def origin(manifest: Manifest) -> str:
        # A stale stage's text is no longer that of the stages before it.
        source = "" if manifest.stage in stale else _source(manifest)
        return f", from {source}" if source else ""

    lines = []
    if model := done.pop("04_pretrain", None):
        lines += [f"{_told(model, 'trained', _trained)}{origin(model)}."]
        lines += _told(model, "standing", _standing).splitlines()
    elif made := done.pop("01_tokenizer", None):
        languages = _some([*map(language_name, made.metrics["fertility"])], "other languages")
        verb = "measured" if made.settings.get("tokenizer") else "trained"
        lines.append(
            f"This run {verb} a tokenizer of {made.metrics['vocab_size']:,} entries on text in "
            f"{languages}{origin(made)}. It pretrained no model."
        )
    if done:
        titles = [STORIES[stage].title for stage in done]
        topics = listed(title[0].lower() + title[1:] for title in titles)
        lines.append(f"{'It also reports' if lines else 'This run reports'} on {topics}.")
    return lines


def _trained(model: Manifest) -> str:
    metrics, settings = model.metrics, model.settings
    kind = metrics.get("architecture", "BertForMaskedLM").removesuffix("ForMaskedLM")
    kind = "a BERT" if kind == "Bert" else f"a {kind} model"
    how = [f"starting from {name}" for name in [settings.get("init_from")] if name]
    how += [f"to imitate {name}" for name in [settings.get("teacher")] if name]
    how += [f"with the author's own {listed(model.functions)}"] * bool(model.functions)
    seen = [f"{metrics['tokens']:,} tokens"] * bool(metrics["tokens"])
    seen += [f"{metrics['texts']:,} short texts"] if "texts" in metrics else []
    languages = _some([*map(language_name, metrics["chunks"])], "other languages")
    took = duration(_stages("pretrain.results:seconds")(metrics))
    what = ", ".join([f"This run trained {kind} of {metrics['parameters']:,} parameters", *how])
    return f"{what}. In {took} it saw {listed(seen)} in {languages}"


def _standing(model: Manifest) -> str:
    from nawah_lib.evaluate.scores import standing

    scored = "downstream.csv" in model.outputs
    lines = standing(model.table("downstream")) if scored else []
    return "\n".join(lines) or "It was not set against a baseline on any labelled task."
