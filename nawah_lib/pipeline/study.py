"""Compare pretrained runs: for a sweep, `nawah compare`, or a report of several runs."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nawah_lib import comparison
from nawah_lib.comparison import BITS, LOSS, Metric, loss_metric
from nawah_lib.evaluate.kinds import KINDS
from nawah_lib.evaluate.scores import METHODS, METRICS, TEST, search_note, title, with_text_answers
from nawah_lib.pipeline.paper import PaperTable, paper_table
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import portable
from nawah_lib.runs.manifest import Manifest
from nawah_lib.stages.pretrain.results import held_out_text, seconds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SIZES = ("parameters", "steps", "tokens", "flops", "training_seconds")  # Columns of `runs`
_OBJECTIVE = ("mask", "loss", "text_loss", "encoder")  # Those of a method's functions that set it


@dataclass(frozen=True)
class Run:
    """One arm, pretrained with one seed."""

    arm: str
    seed: int
    folder: Path  # Its run_dir
    result: Manifest | None  # None if it diverged
    bits: pd.DataFrame | None = None  # Each held-out document's `language`, `bits` and `bytes`


@dataclass(frozen=True)
class Study:
    """What a sweep found. `folder` holds the same as files."""

    summary: pd.DataFrame  # A row for each arm and metric
    verdict: str
    runs: pd.DataFrame  # A row for each arm and seed
    results: dict[str, list[Manifest]]  # Each arm's finished runs, in the order of the seeds
    folder: Path
    changed: Sequence[str] = ()  # The columns of `runs` that say how the arms differ

    def plot(self, x: str | None = None, by: str | Sequence[str] | None = None) -> "Figure":
        """Draw the metrics that the verdict reads against `x`, with a line for each value of `by`.

        Each names a changed setting, or `parameters`, `tokens`, `flops` or `training_seconds`.
        By default, `x` is the first number that the arms differ in, and `by` is what else does.
        """
        return comparison.plot_comparison(self._placed(x, by))

    def _placed(self, x: str | None = None, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Return the summary with the columns by which `plot_comparison` places each arm."""
        if self.summary.empty:
            return self.summary
        arms = self.runs[self.runs.arm.isin(self.summary.arm)].groupby("arm", sort=False)
        table = arms[["seed", *self.changed]].first().drop(columns="seed")
        numbers = [name for name in table if table[name].dtype.kind in "iuf"]
        numbers = [name for name in numbers if table[name].notna().all()]
        table = table.join(arms[list(_SIZES)].mean())
        if not (x := x or next(iter(numbers), None)):
            return self.summary
        lines = [by] if isinstance(by, str) else list(by or ())
        if unknown := [name for name in (x, *lines) if name not in table]:
            raise InputError(f"The runs have no {unknown[0]!r}. {nearest(unknown[0], [*table])}")
        if by is None:  # A size follows from the numbers, so they make no lines of their own.
            lines = [n for n in self.changed if n != x and (x in self.changed or n not in numbers)]
            if lines and not (table.duplicated(x).any() or table.duplicated(lines).any()):
                lines = []  # They change together with `x`, so each line would be one point.
        series = {arm: ", ".join(f"{n}={table.at[arm, n]}" for n in lines) for arm in table.index}
        places = {"value": self.summary.arm.map(table[x]), "series": self.summary.arm.map(series)}
        return self.summary.assign(varied=x, **places)

    def table(self) -> PaperTable:
        """Return each arm's score and difference, as text for `to_latex` and `to_markdown`."""
        return paper_table(self.summary)

    def __repr__(self) -> str:
        return self.verdict


def compare_runs(
    runs: Sequence[Run],
    folder: Path,
    changes: Mapping[str, Mapping[str, Any]] | None = None,
    notes: Sequence[str] = (),
) -> Study:
    """Set each arm against the first that finished all its seeds, in all that they share.

    `changes` maps each setting that the arms differ in to each arm's value. `notes` join the
    verdict.
    """
    results = {run.arm: [r.result for r in runs if r.result and r.arm == run.arm] for run in runs}
    diverged = [run.arm for run in runs if not run.result]
    arms = {arm: own for arm, own in results.items() if arm not in diverged}
    bits = [run for run in runs if run.arm in arms and run.bits is not None]
    metrics, missing = _metrics(arms, bits) if arms else ([], [])
    weights = {arm: [*map(_weights, own)] for arm, own in arms.items()}
    objectives = {arm: _objective(own[0]) for arm, own in arms.items()}
    summary = comparison.compare(metrics, weights=weights, objectives=objectives)
    lines = [comparison.answer(summary), comparison.terms(summary), *comparison.findings(summary)]
    lines += [*_twins(weights), *notes, *missing]
    for arm in dict.fromkeys(diverged):
        count, total = diverged.count(arm), diverged.count(arm) + len(results[arm])
        lines.append(f"{arm}: diverged in {count} of {total} runs, so it is not compared.")
    if metrics:
        lines += _caveats(arms, by_loss=metrics[0].name == LOSS)
    table = pd.DataFrame([_row(run, results[run.arm], metrics) for run in runs])
    table["folder"] = [portable(run.folder) for run in runs]
    changed = {(f"{n} (setting)" if n in table else n): v for n, v in (changes or {}).items()}
    for place, (name, values) in enumerate(changed.items(), 3):
        table.insert(place, name, table.arm.map(values))
    study = Study(summary, "\n".join(filter(None, lines)), table, results, folder, [*changed])
    return replace(study, summary=study._placed())  # So that summary.csv redraws the same figure


def _weights(result: Manifest) -> list[str]:
    """Return the digests of a run's saved tensors, or its folder if it saved none."""
    files = result.outputs.items()
    digests = [one for name, one in sorted(files) if name.endswith(".safetensors")]
    return digests or [str(result.folder)]


def _twins(weights: Mapping[str, Any]) -> Iterator[str]:
    """Name the arms that ended as an earlier one did. `findings` has those of the baseline."""
    for arm, own in weights.items():
        first = next(other for other in weights if weights[other] == own)
        if first not in (arm, next(iter(weights))):
            yield f"{arm}: your change had no effect: it ended with the same weights as {first}."


def _objective(result: Manifest) -> list[Any]:
    """Return what a run was trained to do. A rate of masking only tunes an objective."""
    recipe = result.metrics.get("recipe", {})
    texts = recipe.get("text_weight") and [recipe["text_weight"], recipe["masked_weight"]]
    return [*map(result.functions.get, _OBJECTIVE), texts or None, result.settings.get("teacher")]


def _vary(results: Sequence[Manifest], read: Callable[[Manifest], Any]) -> bool:
    return len({json.dumps(read(one)) for one in results}) > 1


def libraries(result: Manifest) -> list[str]:
    """Return the fingerprints of the library's sources that had a hand in a result."""
    return sorted({code["library"] for code in result.code})


def why_losses_differ(results: Sequence[Manifest]) -> str:
    """Say why the held-out losses of one stage's runs cannot be compared; "" if they can."""
    if _vary(results, libraries):
        return "the runs were made by different versions of the library"
    if _vary(results, lambda one: one.inputs.get("tokenizer", {}).get("fingerprint")):
        return "the runs have different tokenizers, and a loss is per token"
    if _vary(results, lambda one: one.settings.get("init_from") or ""):
        return "the runs start from different models"
    if _vary(results, lambda one: [held_out_text(one), one.settings.get("holdout_tokens")]):
        return "the runs held out different text; equal bins, seq_len and holdout_seed share it"
    if any(one.metrics.get("tokens") == 0 for one in results):
        return "not every run trained on masked tokens"
    return ""


def predictions_path(result: Manifest) -> Path:
    """Return where a run's answers on its tasks are. Format 1 had none, and is scored beside it."""
    is_own = "predictions.csv" in result.outputs
    return (result.folder if is_own else result.folder.with_name("scores")) / "predictions.csv"


def _metrics(
    arms: Mapping[str, Sequence[Manifest]], bits: Sequence[Run]
) -> tuple[list[Metric], list[str]]:
    """Return what can be compared, and a note on what cannot."""
    results = [one for own in arms.values() for one in own]
    if _vary(results, libraries):
        return [], [
            "The runs were made by different versions of the library, so they are not compared. "
            "Make the older ones again with force."
        ]
    metrics: list[Metric] = []
    no_loss, notes = why_losses_differ(results), []
    if not (no_loss or all((one.folder / "heldout.csv").is_file() for one in results)):
        no_loss = "not every run kept its losses chunk by chunk"
    if len(bits) == len(results):
        metrics += _by_language(_document_bits(bits), BITS)
    elif no_loss:
        notes.append(f"Held-out losses are not compared, and share no plot: {no_loss}.")
    else:
        metrics += _by_language(_chunk_losses(arms), LOSS)
    scored = [predictions_path(one).is_file() for one in results]
    if all(scored) and not _vary(results, lambda r: r.inputs.get("tasks", {}).get("fingerprint")):
        metrics += _task_metrics(arms, notes)
    elif any(scored) or not metrics:
        notes.append(
            "Scores on tasks are not compared: the runs were not scored on the same tasks."
        )
    return metrics, notes


def _stacked(
    arms: Mapping[str, Sequence[Manifest]], read: Callable[[Manifest], pd.DataFrame]
) -> tuple[pd.DataFrame, int]:
    """Return a table of each run as one, with its `arm` and its number `run`, and their count."""
    runs = [(arm, one) for arm, own in arms.items() for one in own]
    tables = [read(one).assign(arm=arm, run=number) for number, (arm, one) in enumerate(runs)]
    return pd.concat(tables, ignore_index=True), len(runs)


def _chunk_losses(arms: Mapping[str, Sequence[Manifest]]) -> pd.DataFrame:
    """Return the last step's loss on the chunks that every run scored."""
    table, runs = _stacked(arms, lambda one: one.table("heldout").query("step == step.max()"))
    chunks = table.groupby(["language", "chunk", "masked_tokens"], sort=False)
    table = table.assign(chunk=chunks.ngroup(), seed=table.run, tokens=table.masked_tokens)
    return table[chunks.run.transform("size") == runs]


def _document_bits(runs: Sequence[Run]) -> pd.DataFrame:
    """Return the same table for bits per byte: a document is a chunk, and a byte a token."""
    tables = [run.bits.assign(arm=run.arm, seed=run.seed) for run in runs if run.bits is not None]
    table = pd.concat(tables).query("bytes > 0").reset_index(names="chunk")
    return table.assign(loss=table.bits / table.bytes, tokens=table.bytes)


def _by_language(table: pd.DataFrame, name: str) -> Iterator[Metric]:
    """Yield a loss over all languages, which the verdict reads, and that of each."""
    if len(table):
        yield loss_metric(table, name, rows=table.chunk.nunique())
    for language, rows in table.groupby("language", sort=False):
        if len(rows) < len(table):
            own = f"{name}, {language_name(str(language))}"
            yield loss_metric(rows, own, in_verdict=False, rows=rows.chunk.nunique())


def _task_metrics(arms: Mapping[str, Sequence[Manifest]], notes: list[str]) -> Iterator[Metric]:
    """Yield each test's scores, without the rows that leak. `notes` gets what was left out."""
    text = dict.fromkeys([*TEST, "label", "prediction"], str)
    table, runs = _stacked(
        arms, lambda one: with_text_answers(read_csv(predictions_path(one), dtype=text))
    )
    for test, rows in table.groupby(TEST, sort=False):
        name, kind, by_row = title(*map(str, test)), KINDS[rows.kind.iloc[0]], rows.groupby("row")
        if (by_row.label.nunique() > 1).any() or (by_row.run.nunique() < runs).any():
            notes.append(
                f"{name} is not compared: the runs were tested on different rows. "
                "Give the task a test split of its own."
            )
            continue
        leaked, truth = by_row.leaked.any().astype(bool), by_row.label.first()
        share, is_judged = float(leaked.mean()), not leaked.all()
        truth = truth[~leaked] if is_judged else truth
        if share:
            used = f"{len(truth):,} rows are scored" if is_judged else "no verdict"
            notes.append(f"{name}: {share:.1%} leaks; {used}.")
        methods = [m for m in ("probe", "finetune") if rows.run[rows.method == m].nunique() == runs]
        for method in methods:
            scores: dict[str, dict[str, list[Any]]] = {}  # Score -> arm -> its runs
            for _, own in rows[rows.method == method].groupby("run"):
                answers = own.pivot(index="seed", columns="row", values="prediction")[truth.index]
                for score, value in kind.scores(truth.to_numpy(), answers.to_numpy()).items():
                    scores.setdefault(score, {}).setdefault(own.arm.iloc[0], []).append(value)
            columns = {"rows": len(truth), **dict(zip(TEST, test, strict=True)), "method": method}
            for score, by_arm in scores.items():
                yield Metric(
                    f"{METHODS[method].lower()} {METRICS[score]} on {name}",
                    by_arm,
                    is_judged and (method, score) == (methods[-1], kind.metric),
                    columns | {"score": score, "leaked": share},
                )


def _caveats(arms: Mapping[str, Sequence[Manifest]], by_loss: bool) -> Iterator[str]:
    """Yield what a reader must know to read the differences."""
    first = {arm: own[0] for arm, own in arms.items()}
    results = list(first.values())
    parts = {name: v for one in results for name, v in one.metrics.get("left_out", {}).items()}
    parts = {n: v for n, v in parts.items() if any(m.metrics["recipe"][n] != v for m in results)}
    if {True, False} <= {one.metrics.get("sampled_softmax") for one in results}:
        parts["sampled_softmax_fraction"] = 0.0
    if parts:
        yield (
            f"The models differ in the recipe's {', '.join(parts)} as well, which may outweigh "
            f"the other differences. To make them alike in it, set recipe_options to {parts}."
        )
    everything = [one for own in arms.values() for one in own]
    scored = [one.table("downstream") for one in everything if "downstream.csv" in one.outputs]
    tuned = [table[table.method == "finetune"].get("layers") for table in scored]
    if len({tuple(one.fillna(0)) for one in tuned if one is not None}) > 1:
        yield (
            "The fine-tunes kept different numbers of layers, which is one more difference between "
            "the runs. To make them alike in it, set layers in task_options."
        )
    if by_loss:
        yield results[0].metrics.get("leaks", "")
    for table in scored[:1]:  # What one run knows of leaks is the same for all.
        if "unpaired" in table and table.unpaired.any():
            yield "Transfer may leak: the rows of two languages could not be paired."
        yield search_note(table)
    if any(one.mark() for one in everything):
        yield "These runs were made by other code than today's. force makes them again."


def _row(run: Run, finished: Sequence[Manifest], metrics: Sequence[Metric]) -> dict[str, Any]:
    row = {"arm": run.arm, "seed": run.seed, "state": "diverged"}
    if not (result := run.result):
        return row
    trained = result.metrics.get("trained_parameters", result.metrics["parameters"])
    place = [one.folder for one in finished].index(result.folder)
    return {
        **row,
        "state": "made by other code" if result.mark() else "done",
        **{one.name: one.scores[run.arm][place].mean for one in metrics if run.arm in one.scores},
        **{name: result.metrics.get(name, 0) for name in ("parameters", "steps", "tokens")},
        # A multiplication and an addition for each weight, once forward and twice backward
        "flops": 6.0 * trained * result.metrics.get("tokens", 0),
        "training_seconds": round(seconds(result.metrics), 1),
    }
