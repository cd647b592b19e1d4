"""Compare pretrained runs: for a sweep, `nawah compare`, or a report of several runs."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nawah_lib.bins.overlap import Leaks
from nawah_lib.comparison import LOSS, Metric, compare, findings, loss_metric, plot_comparison
from nawah_lib.evaluate.kinds import KINDS
from nawah_lib.evaluate.scores import METHODS, METRICS, TEST, search_note, title, with_text_answers
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import portable
from nawah_lib.runs.manifest import Manifest
from nawah_lib.stages.pretrain.results import held_out_text, seconds

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Run:
    """One arm, pretrained with one seed."""

    arm: str
    seed: int
    folder: Path  # Its run_dir
    result: Manifest | None  # None if it diverged


@dataclass(frozen=True)
class Study:
    """What a sweep found. `folder` holds the same as files."""

    summary: pd.DataFrame  # A row for each arm and metric
    verdict: str
    runs: pd.DataFrame  # A row for each arm and seed
    results: dict[str, list[Manifest]]  # Each arm's finished runs, in the order of the seeds
    folder: Path

    def plot(self) -> "Figure":
        """Draw the metrics that the verdict reads."""
        return plot_comparison(self.summary)

    def __repr__(self) -> str:
        return self.verdict


def compare_runs(
    runs: Sequence[Run], folder: Path, varied: tuple[str, Mapping[str, float]] | None = None
) -> Study:
    """Set each arm against the first that finished all its seeds, in all that they share.

    `varied` names the one number that the arms differ in, and gives each arm's value.
    """
    results = {run.arm: [r.result for r in runs if r.result and r.arm == run.arm] for run in runs}
    diverged = [run.arm for run in runs if not run.result]
    arms = {arm: own for arm, own in results.items() if arm not in diverged}
    metrics, notes = _metrics(arms) if arms else ([], [])
    summary = compare(metrics)
    if varied:
        summary = summary.assign(varied=varied[0], value=summary.arm.map(varied[1]))
    lines = [*findings(summary), *notes]
    for arm in dict.fromkeys(diverged):
        count, total = diverged.count(arm), diverged.count(arm) + len(results[arm])
        lines.append(f"{arm}: diverged in {count} of {total} runs, so it is not compared.")
    if metrics:
        lines += _caveats(arms, by_loss=metrics[0].name == LOSS)
    table = pd.DataFrame([_row(run, results[run.arm], metrics) for run in runs])
    table["folder"] = [portable(run.folder) for run in runs]
    return Study(summary, "\n".join(filter(None, lines)), table, results, folder)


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
    scored_later = "predictions.csv" not in result.outputs
    return (
        result.folder.with_name("scores") if scored_later else result.folder
    ) / "predictions.csv"


def _metrics(arms: Mapping[str, Sequence[Manifest]]) -> tuple[list[Metric], list[str]]:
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
    if no_loss:
        notes.append(f"Held-out losses are not compared: {no_loss}.")
    else:
        metrics += _loss_metrics(arms)
    scored = [predictions_path(one).is_file() for one in results]
    if all(scored) and not _vary(results, lambda r: r.inputs.get("tasks", {}).get("fingerprint")):
        for found in _task_metrics(arms):
            notes += [found] if isinstance(found, str) else []
            metrics += [found] if isinstance(found, Metric) else []
    elif any(scored) or no_loss:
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


def _loss_metrics(arms: Mapping[str, Sequence[Manifest]]) -> Iterator[Metric]:
    """Yield the last step's loss on the chunks that every run scored, and that of each language."""
    table, runs = _stacked(arms, lambda one: one.table("heldout").query("step == step.max()"))
    chunks = table.groupby(["language", "chunk", "masked_tokens"], sort=False)
    table = table.assign(chunk=chunks.ngroup(), seed=table.run, tokens=table.masked_tokens)
    table = table[chunks.run.transform("size") == runs]
    if len(table):
        yield loss_metric(table, rows=len(table) // runs)
    for language, rows in table.groupby("language", sort=False):
        if len(rows) < len(table):
            name = f"{LOSS}, {language_name(str(language))}"
            yield loss_metric(rows, name, in_verdict=False, rows=len(rows) // runs)


def _task_metrics(arms: Mapping[str, Sequence[Manifest]]) -> Iterator[Metric | str]:
    """Yield each test's scores, without the rows that leak if they are many, and notes on them."""
    text = dict.fromkeys([*TEST, "label", "prediction"], str)
    table, runs = _stacked(
        arms, lambda one: with_text_answers(read_csv(predictions_path(one), dtype=text))
    )
    for test, rows in table.groupby(TEST, sort=False):
        name, kind, by_row = title(*map(str, test)), KINDS[rows.kind.iloc[0]], rows.groupby("row")
        if (by_row.label.nunique() > 1).any() or (by_row.run.nunique() < runs).any():
            yield (
                f"{name} is not compared: the runs were tested on different rows. "
                "Give the task a test split of its own."
            )
            continue
        leaks, truth = Leaks(by_row.leaked.any().to_numpy(bool)), by_row.label.first()
        share, is_judged = leaks.count / len(truth), bool(leaks.judged.any())
        truth = truth[leaks.judged] if is_judged else truth
        if share:
            used = f"{len(truth):,} rows are scored" if is_judged else "no verdict"
            yield f"{name}: {share:.1%} leaks; {used}."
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
    if any(one.metrics["recipe"][name] != parts[name] for one in results for name in parts):
        short = [arm for arm, one in first.items() if one.metrics.get("left_out")]
        yield (
            f"{' and '.join(short)} could not take the recipe's {', '.join(parts)}. That is one "
            "more difference between the arms, and may outweigh the others. To make all arms "
            f"alike in it, set recipe_options to {parts}."
        )
    if {True, False} <= {one.metrics.get("sampled_softmax") for one in results}:
        sampled = [arm for arm, one in first.items() if one.metrics.get("sampled_softmax")]
        yield (
            f"The softmax was sampled only in {' and '.join(sampled)}: that depends on a step's "
            "labels and on the vocabulary's size. To make all arms alike in it, set "
            "recipe_options to {'sampled_softmax_fraction': 0}."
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
        if any(
            one.functions.keys() & {"mask", "loss"} or "texts" in one.metrics for one in results
        ):
            yield (
                "Held-out loss is plain cross-entropy under the default masks, which favours arms "
                "that trained on just that. Name tasks to judge another objective by its uses."
            )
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
    place = [one.folder for one in finished].index(result.folder)
    return {
        **row,
        "state": "made by other code" if result.mark() else "done",
        **{one.name: one.scores[run.arm][place].mean for one in metrics if run.arm in one.scores},
        **{name: result.metrics[name] for name in ("parameters", "steps")},
        "training_seconds": round(seconds(result.metrics), 1),
    }
