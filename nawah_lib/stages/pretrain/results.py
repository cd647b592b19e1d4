"""What a finished 04_pretrain gives its reader: live objects, figures and the conclusion."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib import evaluate, verdicts
from nawah_lib.pretrain.data import Vocabulary
from nawah_lib.runs.display import duration, listed, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import language_name, new_panels, plain, series_style
from nawah_lib.runs.files import read_versioned_json, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.privacy import public
from nawah_lib.stages.pretrain.settings import PretrainSettings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from torch import Tensor

    from nawah_lib.pretrain.method import Method

EARLIER = "earlier.json"  # The held-out curves of the runs that `force` replaced
EARLIER_VERSION = 1
_NO_TEXT = ("tasks", "teacher", "init_from", "pairs")  # Among a run's inputs
_TEXTS = {"texts": "short texts", "pairs": "translations"}
_MOST_RUNS = 7  # On one plot
_AXES = {
    "loss": "Loss at masked tokens (nats)",
    "accuracy": "Held-out masked tokens guessed right",
    "similarity": "Cosine of held-out texts to their targets",
}


class NoResult:
    """Stands for a run's result until it has one, so that no cell shows that of an earlier run."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Jupyter asks every object how to show it.
            raise AttributeError(name)
        raise InputError("The last run did not finish. Run the cell that trains, then this one.")


class PretrainResult(Manifest):
    """A finished run: its manifest and tables, and its model and tokenizer as live objects."""

    _settings: PretrainSettings
    _method: "Method | None"

    def __init__(
        self, manifest: Manifest, settings: PretrainSettings, method: "Method | None"
    ) -> None:
        vars(self).update(vars(manifest), _settings=settings, _method=method)

    def __eq__(self, other: object) -> bool:
        names = [one.name for one in fields(Manifest)]
        return isinstance(other, Manifest) and all(vars(self)[n] == vars(other)[n] for n in names)

    @property
    def has_masked_head(self) -> bool:
        """Whether a model was saved that can fill a gap. A bench saves none."""
        return bool(self.metrics.get("tokens")) and self.metrics.get("masked_head", True)

    def model(self) -> Any:
        """Load the trained model as it was trained, on the CPU and in evaluation mode."""
        from nawah_lib.pretrain.saved import load_model

        folder = self._model_folder()
        build = model_builder(self._settings, self._method, folder)
        return load_model(folder, build, self._settings.seed)

    def tokenizer(self) -> Any:
        """Load the model's tokenizer, as `AutoTokenizer` does."""
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._model_folder())

    def fill(self, text: str, guesses: int = 5) -> "pd.DataFrame":
        """Return the likeliest tokens for each `<mask>` in a text, with their probabilities."""
        import pandas as pd

        if not (self.has_masked_head or self._settings.bench):
            raise InputError("This model has no trained masked head. Try result.embed(texts).")
        model, tokenizer = self._loaded
        ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
        if not len(places := (ids[0] == tokenizer.mask_token_id).nonzero()[:, 0]):
            raise InputError(f"{text!r:.80} has no gap. Write {tokenizer.mask_token} for a word.")
        if ids.shape[1] > tokenizer.model_max_length:
            raise InputError(
                f"The text has {ids.shape[1]:,} tokens, and the model was trained on "
                f"{tokenizer.model_max_length:,} (seq_len). Give a shorter one."
            )
        best, rows = model(input_ids=ids).logits[0, places].softmax(1).topk(guesses), []
        for mask, place in enumerate(places):
            for token, chance in zip(best.indices[mask], best.values[mask].tolist(), strict=True):
                sentence = tokenizer.decode(ids[0].index_fill(0, place, token)[1:-1])
                rows.append((mask + 1, tokenizer.decode(token).strip(), chance, sentence))
        return pd.DataFrame(rows, columns=["mask", "guess", "probability", "sentence"])

    def embed(self, texts: str | Sequence[str]) -> "Tensor":
        """Return a unit vector for each text, of any length, as SentenceTransformer does."""
        from nawah_lib.evaluate.encoder import embed

        return embed(*self._loaded, texts)

    def runs(self) -> "pd.DataFrame":
        """Return `eval.csv` of this run and of the latest others that held out the same text.

        Those are the runs that `force` replaced here, and those in the folders beside `run_dir`.
        The column `run` names each by its learning rate and by what sets it apart. Of a run that
        is left out, it prints why.
        """
        import pandas as pd

        own = _curve(self)
        curves = {fingerprint_value(own["made with"]): own}
        apart: dict[str, list[str]] = {}  # A reason -> the runs that it keeps off the plot
        for curve in _other_curves(self.folder):
            if why := _why_apart(curve, own):
                apart.setdefault(why, []).append(curve.get("place", "a run that force replaced"))
            elif len(curves) < _MOST_RUNS:
                curves.setdefault(fingerprint_value(curve["made with"]), curve)
        for why, places in apart.items():
            say(f"Not on this run's plot: {listed(dict.fromkeys(places[:_MOST_RUNS]))}, {why}")
        made = [curve["made with"] for curve in curves.values()]
        names = dict.fromkeys(name for values in made for name in values)
        differing = [n for n in names if len({repr(values.get(n)) for values in made}) > 1]
        shown = dict.fromkeys(["learning_rate", *differing])
        rows = [
            {"run": ", ".join(f"{n} {curve['made with'].get(n, 'default')}" for n in shown), **row}
            for curve in curves.values()
            for row in curve["eval"]
        ]
        return pd.DataFrame(rows, columns=["run", "step", "language", "loss"])

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        return self.model().requires_grad_(False), self.tokenizer()

    def _model_folder(self) -> Path:
        if self._settings.bench:
            raise InputError("A bench saves no model. Set bench to 0 to train one.")
        now, weights = read_manifest(self.folder), "model/model.safetensors"
        if not now or now.outputs.get(weights) != self.outputs.get(weights):
            raise InputError(
                f"{self.folder} no longer holds this run's model. To keep several models, give "
                "each run its own run_dir."
            )
        return self.folder / "model"


def model_builder(
    settings: PretrainSettings, method: "Method | None", folder: Path
) -> Callable[[], Any] | None:
    """Return what builds the model in `folder` untrained, where that is a user's function."""
    if not (method and method.own.keys() & {"model", "encoder"}):
        return None
    vocabulary = Vocabulary.load(folder)
    return lambda: method.encoder(method.model(settings, vocabulary))


def held_out_text(manifest: Manifest) -> list[Any]:
    """Return all that decides a run's held-out tokens. Losses compare only where it is equal."""
    values = manifest.settings
    inputs = [one["fingerprint"] for name, one in manifest.inputs.items() if name not in _NO_TEXT]
    inputs += [public(values.get("init_from"))] * manifest.metrics.get("encoded_again", False)
    seed = values["seed"] if values.get("holdout_seed") is None else values["holdout_seed"]
    inputs += ["spread"] * (manifest.resolved.get("sampling") == "spread")
    return [*inputs, *map(values.get, ("seq_len", "share", "holdout_chunks")), seed]


def _curve(manifest: Manifest) -> dict[str, Any]:
    """Return a run's held-out losses, with how it was made and which text they are on."""
    settings = PretrainSettings(**manifest.settings, run_dir=manifest.folder.parent)
    values = settings.model_identity(settings.identity())
    rate = manifest.as_used().get("learning_rate") or settings.chosen_recipe.learning_rate
    recipe = asdict(settings.chosen_recipe)
    values |= {name: recipe[name] for name in values.pop("recipe_options", {})}
    for name, parts in manifest.functions.items():
        values[name] = f"of your own ({fingerprint_value(parts)[:4]})"
    return {
        "made with": {**public(values), "learning_rate": f"{rate:g}"},
        "text": held_out_text(manifest),
        "tokenizer": manifest.inputs.get("tokenizer", {}).get("fingerprint"),
        # An untrained head's loss is no curve to compare with.
        "eval": manifest.table("eval").to_dict("records") if manifest.metrics["tokens"] else [],
    }


def _why_apart(curve: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    """Say why another run's losses are not on the same text as ours; "" if they are."""
    if curve["text"] == own["text"]:
        return ""
    if curve.get("tokenizer", own["tokenizer"]) != own["tokenizer"]:
        return (
            "made with another tokenizer, and a loss is per token. To share one, set tokenizer_dir "
            "and bins to those of one run, or use a sweep."
        )
    names = ("holdout_seed (or seed)", "holdout_chunks", "share", "seq_len")
    ends = zip(names, curve["text"][::-1], own["text"][::-1], strict=False)
    other = listed([name for name, theirs, ours in ends if theirs != ours])
    return f"measured on other held-out text, through its {other or 'bins, sampling or init_from'}."


def _earlier_curves(folder: Path) -> list[dict[str, Any]]:
    if not (path := folder / EARLIER).is_file():
        return []
    return public(read_versioned_json(path, EARLIER_VERSION, "Delete it.")["runs"])


def _other_curves(folder: Path) -> Iterator[dict[str, Any]]:
    yield from _earlier_curves(folder)
    beside = folder.parent.parent.glob(f"*/{folder.name}/eval.csv")
    for path in sorted(beside, key=lambda path: -path.stat().st_mtime):
        with suppress(InputError):  # A damaged run says so when it is used.
            if manifest := read_manifest(path.parent):
                yield _curve(manifest) | {"place": path.parents[1].name}


def remember_earlier(previous: Manifest, out: Path) -> None:
    """Keep in `out` the curves of a run that is about to be replaced, and of those before it."""
    with suppress(InputError):  # Its records are damaged.
        runs = [_curve(previous), *_earlier_curves(previous.folder)][:_MOST_RUNS]
        write_json(out / EARLIER, {"format_version": EARLIER_VERSION, "runs": runs})


def plot_loss(training: "pd.DataFrame", held_out: "pd.DataFrame", masked: bool = True) -> "Figure":
    """Show whether the model learns each language, from `train.csv` and `eval.csv`.

    `masked` says whether masked tokens were trained on; if not, their scores mean nothing.
    """
    from nawah_lib.comparison import plot_curves

    texts = "similarity" in held_out or not masked
    shown = ["loss", *["accuracy"] * masked, *["similarity"] * texts]
    panels = {name: _AXES[name] for name in shown}
    if not masked:
        panels["loss"], held_out = "Loss on text vectors", held_out.drop(columns="loss")
    label = "Training" + ", both losses" * (masked and texts)
    return plot_curves(training, held_out, panels, label=label)


def plot_runs(runs: "pd.DataFrame") -> "Figure":
    """Show several runs' held-out loss in each language, from `PretrainResult.runs`."""
    languages, labels = list(runs.language.unique()), list(runs.run.unique())
    figure, panels = new_panels(len(languages), 0.25 * len(labels))
    for axes, language in zip(panels, languages, strict=True):
        for label, rows in runs[runs.language == language].groupby("run", sort=False):
            style = series_style(labels.index(label))
            axes.plot(rows.step, rows.loss, label=plain(str(label)), **style)
        axes.set(title=plain(language_name(language)), xlabel="Step", ylabel="Held-out loss (nats)")
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center")
    return figure


def seconds(metrics: Mapping[str, Any]) -> float:
    """Return a run's training time, with that of the teacher."""
    return metrics["training_seconds"] + metrics.get("lesson_seconds", 0)


def conclusion(manifest: Manifest) -> str:
    """Say in a few lines what a finished run found."""
    if manifest.settings.get("bench"):
        return "A bench trains no model. Set bench to 0 to train one."
    metrics, held_out = manifest.metrics, manifest.table("eval")
    seen = [f"{metrics['tokens']:,} tokens ({metrics['passes']:,.2f} passes)"]
    seen += [f"{metrics[n]:,} {what}" for n, what in _TEXTS.items() if metrics.get(n)]
    answer = "Inconclusive: the model was not scored on a labelled task. Name its files in tasks."
    if "downstream.csv" in manifest.outputs:
        answer = evaluate.conclusion(manifest.table("downstream"))
    lines = [
        answer,
        f"{metrics['parameters']:,} parameters saw {' and '.join(seen)} "
        f"in {duration(seconds(metrics))}.",
    ]
    lines.append(metrics.get("usage", ""))
    chunks = manifest.table("heldout") if "heldout.csv" in manifest.outputs else held_out[:0]
    for language, rows in held_out.groupby("language", sort=False):
        name, own = language_name(str(language)), chunks[chunks.language == language]
        if metrics["tokens"]:
            change = _change_in_loss(rows, own, held_out.language.nunique())
            lines.append(f"{name} held-out loss {change}.")
        if "similarity" in rows and rows.similarity.notna().any():
            cosine = rows.similarity.iloc[-1]
            lines.append(f"{name} held-out texts have a cosine of {cosine:.2f} to their targets.")
    if metrics["tokens"] and not metrics.get("masked_head", True):
        lines.append("The saved encoder has no masked head: that loss is of Method's model.")
    lines.append(metrics.get("leaks", "The held-out text was not searched for leaks."))
    return "\n".join(filter(None, lines))


def _change_in_loss(rows: "pd.DataFrame", chunks: "pd.DataFrame", comparisons: int) -> str:
    ends = f"from {rows.loss.iloc[0]:.2f} to {rows.loss.iloc[-1]:.2f}"
    if chunks.step.nunique() < 2:  # Format 1 kept no losses by chunk, so there is no interval.
        return f"went {ends}"
    before, after = (
        verdicts.mean_loss(one.loss, one.masked_tokens) for _, one in chunks.groupby("step")
    )
    change = verdicts.difference(after, before, comparisons=comparisons)
    if not change.sign:
        return f"went {ends}, which is within chance"
    return f"{'fell' if change.sign < 0 else 'rose'} {ends}: {change:+.2f}"
