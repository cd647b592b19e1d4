"""Model cards: a README.md in the Hub's form, holding only the figures that are passed in."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from huggingface_hub import ModelCard, ModelCardData
from safetensors import safe_open

from nawah_lib.evaluate.calibration import ACCEPTED, CALIBRATION_KEY
from nawah_lib.evaluate.scores import by_test, score_table, search_note, title
from nawah_lib.evaluate.verdict import leak_notes
from nawah_lib.evaluate.windows import WINDOWS_KEY
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.privacy import public
from nawah_lib.training.models import LINEAGE_KEY, MASKED_HEAD_KEY, VECTORS_KEY, is_stock_class

CLASSIFIER_TAG = "nawah-classifier"
_SHOWN_RATES, _SHOWN_LABELS = ("0.01", "0.05", "0.1"), 4  # Of operating points
_POINT_COLUMNS = ["Label", "False alarms, at most", "Threshold on its probability", "Recall"]
_ARGUMENTS = {  # Of a call to the pipeline, by the kind of task
    "single": '"A text to label.", truncation=True',
    "pair": '{"text": "One text.", "text_pair": "Another."}, truncation=True',
    "multilabel": '"A text to label.", truncation=True, top_k=None',
}


def write_model_card(
    model_dir: Path,
    *,
    languages: Sequence[str],
    facts: Mapping[str, Any],
    held_out: pd.DataFrame | None = None,
    downstream: pd.DataFrame | None = None,
    on_sample: bool = False,
    stock: bool = True,
    lineage: Sequence[str] = (),
    masked_head: bool = True,
) -> Path:
    """Write a pretrained model's README.md, and return its path.

    `facts` maps labels to values, such as the parameters and the steps. `held_out` has eval.csv's
    columns, and its last step is shown. `on_sample` says that the embedded sample was used.
    The class and any n-gram memory are read from config.json. `stock=False` says that the model
    also has hooks or wrapped modules. `lineage` has a sentence for each model that this one
    learned from. `masked_head=False` says that its masked-token head was not trained.
    """
    config = _config(model_dir)
    classes, memory = config.get("architectures") or [], "ngram_orders" in config
    masked_head = masked_head and config.get(MASKED_HEAD_KEY, True)
    names, losses = " and ".join(map(language_name, languages)), []
    if held_out is not None:
        last = held_out[held_out.step == held_out.step.max()].itertuples()
        losses = [(language_name(r.language), f"{r.loss:.3f}", f"{r.accuracy:.1%}") for r in last]
    fields = {
        "title": f"A {'masked language model' if masked_head else 'text encoder'} for {names}",
        "architecture": classes[0] if classes else "model",
        "stock": stock and all(map(is_stock_class, classes)),
        "masked_head": masked_head,
        "memory": memory,
        "vectors": config.get(VECTORS_KEY, not masked_head) and stock and not memory,
        "facts": public(dict(facts)),
        "lineage": public(list(lineage)),
        "losses": losses,
        "on_sample": on_sample,
        "pipeline_tag": "fill-mask" if masked_head else "feature-extraction",
        "tags": ["nawah"] if masked_head else ["nawah", "sentence-similarity"],
    }
    if memory or not fields["stock"]:  # The Hub would offer code that loads another model.
        fields |= {"pipeline_tag": None, "library_name": None, "tags": ["nawah"]}
    return _write(model_dir, languages, downstream, fields)


def describe_classifier(folder: Path) -> dict[str, Any]:
    """Return what a card and an evaluation's page say of a saved classifier.

    That is its `size`, a sentence on its `rejection`, and a table of its `operating_points`.
    """
    config, file = _config(folder), folder / "model.safetensors"
    with safe_open(file, "np") as weights:
        count = sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
    fitted, rejection = config.get(CALIBRATION_KEY, {}), "It has no threshold, and rejects no text."
    if "Token" in config["architectures"][0]:
        rejection = "A tagger has no threshold. A text's confidence is that of its least sure word."
    elif threshold := fitted.get("threshold"):
        several = fitted["multi_label"]
        energy = "-sum(log(1 - p))" if several else "-mean(log(p))"
        rejection = (
            f"A text is rejected as none of these labels if its energy score, {energy} over all "
            f"the labels' probabilities, is below the threshold {threshold:.4f}. That accepts "
            f"{ACCEPTED:.0%} of in-domain text, and guarantees no rate of out-of-domain rejection."
        )
        if len(config["id2label"]) == 2 and not several:
            least = 0.5 + math.sqrt(max(0.0, 0.25 - math.exp(-2 * threshold)))
            rejection += f" With two labels it only rejects a confidence below {least:.1%}."
    points = [
        (
            config["id2label"][str(number)],
            f"{float(rate):.0%}",
            f"{point['threshold']:.6g}",
            f"{point['recall']:.1%}",
        )
        for number, own in enumerate(fitted.get("operating_points", ()))
        for rate, point in own.items()
        if rate in _SHOWN_RATES and len(config["id2label"]) <= _SHOWN_LABELS
    ]
    return {
        "size": f"{count:,} parameters, in {file.stat().st_size / 1e6:.1f} MB",
        "rejection": rejection,
        "operating_points": pd.DataFrame(points, columns=_POINT_COLUMNS),
    }


def write_classifier_card(folder: Path, seed: int, scores: pd.DataFrame) -> None:
    """Write the README.md of the classifier in `folder`, given its and the baselines' scores."""
    first, config = scores[scores.method == "finetune"].iloc[0], _config(folder)
    source, of_texts = first.train_language, first.kind in _ARGUMENTS
    facts = {
        "Labels": ", ".join(sorted(config["label2id"], key=config["label2id"].get)),
        "Size": (about := describe_classifier(folder))["size"],
        "Training examples": int(first.train_examples),
        "Seed": str(seed),
        "Settings": first.chosen,
    }
    fields = {
        "title": f"A classifier for {title(first.task, source, source)}",
        "arguments": _ARGUMENTS.get(first.kind),
        "classifier": True,
        "facts": facts,
        "lineage": config[LINEAGE_KEY],
        "calibration": config.get(CALIBRATION_KEY),
        **about,
        "windows": config[WINDOWS_KEY] if of_texts else None,
        "ordinary": config["id2label"].get(str(config[WINDOWS_KEY]["ordinary"])),
        "length": json.loads((folder / "tokenizer_config.json").read_bytes())["model_max_length"],
        "pipeline_tag": "text-classification" if of_texts else "token-classification",
        "tags": [CLASSIFIER_TAG],
    }
    if not of_texts:  # The Hub would offer a call to the pipeline.
        fields["library_name"] = None
    _write(folder, source.split("+"), scores, fields)


def _write(folder: Path, languages: Sequence[str], scores: Any, fields: dict[str, Any]) -> Path:
    """Fill in card.md."""
    if scores is not None and len(scores):
        shown = score_table(scores)
        leaks = {name: " ".join(leak_notes(rows)) for name, rows in by_test(scores)}
        fields["scores"] = _table(list(shown), shown.itertuples(index=False))
        notes = [_text(f"{name}: {found}") for name, found in leaks.items() if found]
        fields["notes"] = [*notes, search_note(scores)]
        own = scores.seeds[~scores.method.str.endswith("_untrained")]
        fields["seeds"] = max(own, default=scores.seeds.max())
    # The Hub accepts only language codes.
    codes = [name for name in languages if re.fullmatch("[a-z]{2,3}", name) and name != "und"]
    tags = {name: fields[name] for name in ("pipeline_tag", "tags")}
    library = fields.get("library_name", "transformers")
    data = ModelCardData(language=codes or None, library_name=library, **tags)
    template = str(Path(__file__).with_name("card.md"))
    with atomic_path(path := Path(folder, "README.md")) as partial:
        ModelCard.from_template(data, template, text=_text, table=_table, **fields).save(partial)
    return path


def _config(folder: Path) -> dict[str, Any]:
    path = Path(folder, "config.json")
    return json.loads(path.read_bytes()) if path.is_file() else {}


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
