"""Model cards: a README.md in the Hub's form, holding only the figures that are passed in."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.evaluate.calibration import CALIBRATION_KEY, KEPT
from nawah_lib.evaluate.scores import (
    METHODS,
    METRICS,
    leak_notes,
    metric_of,
    panels,
    search_note,
    seeds_of,
    title,
    with_interval,
)
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import atomic_path

if TYPE_CHECKING:
    import pandas as pd

CLASSIFIER_TAG = "nawah-classifier"


def _text(value: Any) -> str:
    """Write a value so that Markdown shows it as it is, within one cell."""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return re.sub(r"[\\`*|<>&\[\]~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [" | ".join(map(_text, row)) for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def _usage(task: str, arguments: str) -> str:
    return (
        "```python\nfrom transformers import pipeline\n\n"
        f'model = pipeline("{task}", model="path/to/this/folder")\nmodel({arguments})\n```'
    )


def _write(folder: Path, metadata: Mapping[str, Any], sections: Sequence[str]) -> Path:
    # JSON values are YAML, and keep a language named `no` from becoming False.
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items() if value)
    path = Path(folder, "README.md")
    with atomic_path(path) as partial:
        body = "\n\n".join(sections)
        partial.write_text(f"---\nlibrary_name: transformers\n{front}---\n\n{body}\n", "utf-8")
    return path


def _hub_languages(languages: Iterable[str]) -> list[str]:
    """Keep the names that the Hub accepts as language codes."""
    return [name for name in languages if re.fullmatch("[a-z]{2,3}", name) and name != "und"]


def write_model_card(
    model_dir: Path,
    *,
    languages: Sequence[str],
    facts: Mapping[str, Any],
    held_out: "pd.DataFrame | None" = None,
    downstream: "pd.DataFrame | None" = None,
    on_sample: bool = False,
    stock: bool = True,
    lineage: Sequence[str] = (),
    masked_head: bool = True,
) -> Path:
    """Write a pretrained model's README.md, and return its path.

    `facts` maps labels to values, such as the parameters and the steps. `held_out` has eval.csv's
    columns, and its last step is shown. `on_sample` says that the embedded sample was used.
    The class is read from config.json. `stock=False` says that the class alone is not the model,
    which also has hooks or wrapped modules. `lineage` has a sentence for each model that this one
    learned from. `masked_head=False` says that its masked-token head was not trained.
    """
    names = _text(" and ".join(map(language_name, languages)))
    sections = [
        f"# A {'masked language model' if masked_head else 'text encoder'} for {names}",
        *_how_to_load(Path(model_dir, "config.json"), stock, masked_head),
        "## Model and training",
        _table(["", "Value"], facts.items()),
        *_lineage(lineage),
    ]
    if held_out is not None and len(held_out):
        last = held_out[held_out.step == held_out.step.max()].itertuples()
        scores = [(language_name(r.language), f"{r.loss:.3f}", f"{r.accuracy:.1%}") for r in last]
        sections += [
            "## Held-out text",
            _table(["Language", "Loss at masked tokens (nats)", "Accuracy"], scores),
        ]
    if downstream is not None and len(downstream):
        sections += ["## Downstream tasks", *_downstream(downstream)]
    sections += [
        "## Limits",
        "The figures above are all that was measured. The model repeats the errors and biases of "
        "its training text, and is bound by that text's licence.",
    ]
    if on_sample:
        sections.append(
            "This run used Nawah's embedded sample, which is model-written and model-labelled. "
            "Figures that rest on it show the pipeline at work, not a model's quality."
        )
    metadata = {
        "language": _hub_languages(languages),
        "pipeline_tag": "fill-mask" if masked_head else "feature-extraction",
        "tags": ["nawah"] if masked_head else ["nawah", "sentence-similarity"],
    }
    return _write(model_dir, metadata, sections)


def _lineage(sentences: Sequence[str], base: str = "") -> list[str]:
    """Return the section on lineage, which goes on with that in the card of `base`, a folder."""
    lines, card = [f"- {_text(one)}" for one in sentences], Path(base, "README.md")
    if base and card.is_file():
        found = re.search(r"## Lineage\s+((?:- .*\n)+)", card.read_text("utf-8", "replace"))
        lines += [f"  {line}" for line in found[1].splitlines()] if found else []
    return ["## Lineage", "\n".join(lines)] if lines else []


def _how_to_load(config: Path, stock: bool, masked_head: bool) -> list[str]:
    from nawah_lib.evaluate.encoder import is_stock_class

    classes = json.loads(config.read_bytes()).get("architectures") if config.is_file() else None
    opening = f"A {_text(classes[0]) if classes else 'model'} pretrained with Nawah."
    if not (stock and all(map(is_stock_class, classes or ()))):
        return [
            f"{opening} It has code of its own, which this folder does not hold, so stock "
            "transformers would load another model or none. Build it with the code that trained "
            "it, and load `model.safetensors` into that."
        ]
    if not masked_head:
        return [
            f"{opening} Its masked-token head was not trained, so it cannot fill in masks. It "
            "loads with stock libraries, to embed texts as their mean state or to be fine-tuned.",
            "```python\nfrom sentence_transformers import SentenceTransformer\n\n"
            'model = SentenceTransformer("path/to/this/folder")\n'
            'vectors = model.encode(["The Nile is long.", "النيل طويل."])\n'
            "model.similarity(vectors, vectors)\n```",
        ]
    return [
        f"{opening} It loads with stock transformers, to fill in masks or to be fine-tuned.",
        _usage("fill-mask", 'f"The capital of Egypt is {model.tokenizer.mask_token}."'),
    ]


def _downstream(table: "pd.DataFrame") -> list[str]:
    methods = list(dict.fromkeys(table.method))
    rows, notes = [], []
    for name, _, scores in panels(table):
        first = scores.iloc[0]
        metric = metric_of(first)
        cells = [with_interval(scores.loc[m], metric) if m in scores.index else "" for m in methods]
        what = name if metric == "accuracy" else f"{name} ({METRICS[metric]})"
        rows.append([what, int(first.test_examples), *cells])
        if found := leak_notes(first, verdict=False):
            notes.append(_text(f"{name}: {' '.join(found)}"))
    return [
        "Test accuracy, or the metric named, in percent with its 95% interval. "
        f"Seeds: {seeds_of(table)}.",
        _table(["Task", "Test texts", *(METHODS[method] for method in methods)], rows),
        *notes,
        search_note(table),
    ]


def write_classifier_card(
    folder: Path, base: str, labels: Sequence[str], seed: int, scores: "pd.DataFrame"
) -> None:
    """Write a saved classifier's README.md. `scores` are its rows and then its baselines'."""
    first = scores.iloc[0]
    facts = {
        "Labels": ", ".join(labels),
        "Training examples": int(first["train_examples"]),
        "Seed": str(seed),
        "Settings": first["chosen"],
    }
    metrics = [metric for metric in METRICS if scores[metric].notna().all()]
    rows = [
        (
            *(METHODS[row["method"]], language_name(row["test_language"])),
            *(row["test_examples"], row["test_leaked"]),
            *(with_interval(row, metric) for metric in metrics),
        )
        for row in scores.to_dict("records")
    ]
    source, pair = first["train_language"], '{"text": "One text.", "text_pair": "Another."}'
    pipeline, arguments = {
        "pair": ("text-classification", f"{pair}, truncation=True"),
        "multilabel": ("text-classification", '"A text to label.", truncation=True, top_k=None'),
        **dict.fromkeys(("tagging", "entities"), ("token-classification", '"Words to tag ."')),
    }.get(first["kind"], ("text-classification", '"A text to label.", truncation=True'))
    sections = [
        f"# A classifier for {_text(title(first['task'], source, source))}",
        _usage(pipeline, arguments),
        _table(["", "Value"], facts.items()),
        "## Scores",
        "The fine-tune is these very weights. In percent, with 95% intervals.",
        _table(["Method", "Language", "Texts", "Leaked", *(METRICS[m] for m in metrics)], rows),
        *dict.fromkeys(n for row in scores.to_dict("records") for n in leak_notes(row, False)),
        search_note(scores),
        "## Confidence",
        _confidence(json.loads(Path(folder, "config.json").read_bytes()).get(CALIBRATION_KEY)),
        *_lineage([f"Fine-tuned from {base}."], base),
    ]
    metadata = {"language": _hub_languages(source.split("+")), "pipeline_tag": pipeline}
    _write(folder, {**metadata, "tags": [CLASSIFIER_TAG]}, sections)


def _confidence(calibration: Mapping[str, Any] | None) -> str:
    if not calibration:
        return "It is not calibrated: a score is no probability, and no text is rejected."
    fitted = (
        "The scores are calibrated: the head's weights include a temperature of {temperature:.3g}, "
        "fitted on {examples:,} examples from {on}.".format(**calibration)
    )
    if not calibration["threshold"]:
        return f"{fitted} They are too few for a threshold, so no text is rejected."
    energy = "-sum(log(1 - p))" if calibration["multi_label"] else "-mean(log(p))"
    return (
        f"{fitted} A text is none of these labels if its energy score, `{energy}` over all the "
        f"labels' scores, is below {calibration['threshold']:.4f}. That keeps {KEPT:.0%} of those "
        f"examples, and does not catch every stranger. config.json has `{CALIBRATION_KEY}`."
    )
