"""Compare arms that were pretrained over the same seeds: the tables, the verdict and the figure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nawah_lib.bins.overlap import Leaks
from nawah_lib.evaluate import evaluate_encoder
from nawah_lib.evaluate.kinds import KINDS
from nawah_lib.evaluate.scores import METHODS, METRICS, TEST, search_note, title, with_text_answers
from nawah_lib.pipeline.project import recorded_settings
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import language_name, new_figure, plain, series_style
from nawah_lib.runs.files import portable
from nawah_lib.runs.manifest import Manifest
from nawah_lib.stages.pretrain.results import seconds
from nawah_lib.verdicts import (
    Estimate,
    Scores,
    by_model,
    difference,
    interval,
    mean_loss,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LOSS = "held-out loss"
SUMMARY = [
    *("arm", "metric", "mean", "mean_low", "mean_high"),
    *("difference", "difference_low", "difference_high", "against", "seeds", "in_verdict"),
]


@dataclass(frozen=True)
class Run:
    """One arm, pretrained with one seed."""

    arm: str
    seed: int
    folder: Path  # Its run_dir
    result: Manifest | None  # None if it diverged


@dataclass(frozen=True)
class _Metric:
    """One thing that was measured on the same rows in each finished run."""

    name: str
    scores: list[Scores]  # In the order of the runs
    in_verdict: bool
    columns: dict[str, Any]  # What else the summary says of it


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
        return plot_study(self.summary)

    def __repr__(self) -> str:
        return self.verdict


def _held_out_metrics(results: Sequence[Manifest]) -> Iterator[_Metric]:
    """Yield the last step's loss on the chunks that every run scored, and that of each language."""
    tables = [result.table("heldout") for result in results]
    keys = ["language", "chunk", "masked_tokens"]
    last = [table[table.step == table.step.max()].set_index(keys).loss for table in tables]
    losses = pd.concat(last, axis=1, join="inner")
    languages = losses.groupby("language", sort=False)
    parts = {LOSS: losses} if len(losses) else {}
    if languages.ngroups > 1:
        parts |= {f"{LOSS}, {language_name(str(name))}": rows for name, rows in languages}
    for name, rows in parts.items():
        tokens = rows.index.get_level_values("masked_tokens")
        scores = [mean_loss(run, tokens) for run in rows.to_numpy().T]
        yield _Metric(name, scores, name == LOSS, {"rows": len(rows)})


def _predictions(result: Manifest) -> Path:
    """Find a run's answer for each test row, scoring it again if it is too old to have them."""
    if "predictions.csv" in result.outputs:
        return result.folder / "predictions.csv"
    if not (path := result.folder.with_name("scores") / "predictions.csv").exists():
        settings: Any = recorded_settings(result)
        options = settings.scoring_of(result.metrics)
        model, tasks = result.folder / "model", settings.task_files
        evaluate_encoder(model, tasks, options, seed=settings.seed, out=path.parent)
    return path


def _task_metrics(results: Sequence[Manifest]) -> Iterator[_Metric]:
    """Yield each test's scores, without the rows that leak if they are many."""
    text = dict.fromkeys([*TEST, "label", "prediction"], str)
    tables = [with_text_answers(read_csv(_predictions(one), dtype=text)) for one in results]
    everything = pd.concat(tables, keys=range(len(tables)), names=["run"]).reset_index("run")
    for test, rows in everything.groupby(TEST, sort=False):
        name, kind = title(*map(str, test)), KINDS[rows.kind.iloc[0]]
        each_row = rows.groupby("row").agg(
            label=("label", "first"),
            labels=("label", "nunique"),
            runs=("run", "nunique"),
            leaked=("leaked", "any"),
        )
        if (each_row.labels > 1).any() or (each_row.runs < len(results)).any():
            raise InputError(
                f"{name}: the runs were tested on different rows, so they cannot be compared. "
                "Give the task a test split of its own, and run the same again."
            )
        leaks = Leaks(each_row.leaked.to_numpy(bool))
        judged = each_row[leaks.judged] if leaks.judged.any() else each_row
        methods = [method for method in ("probe", "finetune") if method in set(rows.method)]
        for method in methods:
            answers = [
                own.pivot(index="seed", columns="row", values="prediction")[judged.index]
                for _, own in rows[rows.method == method].groupby("run")
            ]
            truth = judged.label.to_numpy()
            scores = [kind.scores(truth, one.to_numpy()) for one in answers]
            for score in scores[0]:
                yield _Metric(
                    f"{METHODS[method].lower()} {METRICS[score]} on {name}",
                    [one[score] for one in scores],
                    (method, score) == (methods[-1], kind.metric) and bool(leaks.judged.any()),
                    {"rows": len(judged), **dict(zip(TEST, test, strict=True))}
                    | {"method": method, "score": score, "leaked": leaks.count / len(each_row)},
                )


def _summarise(finished: Sequence[Run], metrics: Sequence[_Metric], arms: list[str]) -> Any:
    """Set each of the arms against the first, seed by seed."""
    rows, read = [], sum(metric.in_verdict for metric in metrics)
    for metric in metrics if arms else ():
        # What the verdict does not read is one more way to find something, so it allows for all.
        comparisons = (len(arms) - 1) * (read if metric.in_verdict else len(metrics))
        runs = list(zip(finished, metric.scores, strict=True))
        by_arm = {arm: [scores for run, scores in runs if run.arm == arm] for arm in arms}
        base = by_model(by_arm[arms[0]])
        for arm, models in by_arm.items():
            scores = by_model(models)
            row = {"arm": arm, "metric": metric.name, **interval(scores).columns("mean")}
            if arm != arms[0]:
                # Fine-tuning seeds are the runs only where there is one model, and do not pair.
                gap = difference(scores, base, paired=len(models) > 1, comparisons=comparisons)
                row |= {**gap.columns("difference"), "against": arms[0]}
            rows.append({**row, "seeds": len(models), "in_verdict": metric.in_verdict})
            rows[-1] |= metric.columns
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*SUMMARY, *(rows[-1] if rows else ())])))


def _finding(row: Any) -> str:
    gap = Estimate(row.difference, row.difference_low, row.difference_high, row.seeds > 1)
    if row.metric == LOSS:
        spec, unit, is_better = "+.3f", "nats a token", gap.sign < 0
    else:
        gap, spec, unit, is_better = gap.percent(), "+.1f", "points", gap.sign > 0
    if gap.sign and not all(float(f"{end:{spec}}") for end in (gap.low, gap.high)):
        spec = "+.2g"  # An end would be rounded to zero.
    if not gap.sign:
        words = f"no difference from {row.against} in {row.metric}"
    elif gap.general:
        words = f"{'better' if is_better else 'worse'} than {row.against} in {row.metric}"
    else:
        level = "higher" if gap.sign > 0 else "lower"
        words = f"this one model has a {level} {row.metric} than that of {row.against}"
    return f"{row.arm}: {words}, {gap:{spec}} {unit}."


def _conclude(summary: pd.DataFrame) -> list[str]:
    """Word the differences that the verdict reads, and say how far they reach."""
    read = summary[summary.in_verdict.astype(bool) & summary.against.notna()]
    lines = [_finding(row) for row in read.itertuples()]
    if "leaked" in summary:
        for test, rows in summary[summary.leaked > 0].groupby(TEST, sort=False):
            used = (
                f"{rows.rows.iloc[0]:,} rows are scored" if rows.in_verdict.any() else "no verdict"
            )
            lines.append(f"{title(*map(str, test))}: {rows.leaked.iloc[0]:.1%} leaks; {used}.")
    if read.empty:
        return [*lines, "Nothing is left to compare."]
    seeds = read.seeds.iloc[0]
    together = f", and allow for {len(read)} comparisons" if len(read) > 1 else ""
    if seeds == 1:
        scope = (
            f"The 95% intervals leave out the chance in pretraining{together}. One seed describes "
            "these models only, and says nothing of the methods: run 3 or more."
        )
    else:
        scope = (
            f"The 95% intervals count the held-out rows and {seeds} pretraining seeds{together}. "
            "They hold for this text, model size and length of training."
        )
    return [*lines, scope]


def _caveats(runs: Sequence[Run], arms: list[str], by_loss: bool) -> Iterator[str]:
    """Yield what a reader must know to read the differences."""
    for arm in dict.fromkeys(run.arm for run in runs):
        own = [run for run in runs if run.arm == arm]
        if failed := sum(run.result is None for run in own):
            yield f"{arm}: diverged in {failed} of {len(own)} runs, so it is not compared."
    compared = [(run.arm, run.result) for run in runs if run.result and run.arm in arms]
    first = dict(reversed(compared))
    parts = {n: v for _, one in compared for n, v in one.metrics.get("left_out", {}).items()}
    if any(one.metrics["recipe"][n] != parts[n] for one in first.values() for n in parts):
        short = [arm for arm in arms if first[arm].metrics.get("left_out")]
        yield (
            f"{' and '.join(short)} could not take the recipe's {', '.join(parts)}. That is one "
            "more difference between the arms, and may outweigh the others. To make all arms "
            f"alike in it, set recipe_options to {parts}."
        )
    if {True, False} <= {one.metrics.get("sampled_softmax") for one in first.values()}:
        sampled = [arm for arm in arms if first[arm].metrics.get("sampled_softmax")]
        yield (
            f"The softmax was sampled only in {' and '.join(sampled)}: that depends on a step's "
            "labels and on the vocabulary's size. To make all arms alike in it, set "
            "recipe_options to {'sampled_softmax_fraction': 0}."
        )
    scored = [one.table("downstream") for _, one in compared if "downstream.csv" in one.outputs]
    tuned = [table[table.method == "finetune"].get("layers") for table in scored]
    if len({tuple(one.fillna(0)) for one in tuned if one is not None}) > 1:
        yield (
            "The fine-tunes kept different numbers of layers, which is one more difference between "
            "the runs. To make them alike in it, set layers in task_options."
        )
    others = [
        one.functions.keys() & {"mask", "loss"} or "texts" in one.metrics for one in first.values()
    ]
    if by_loss and any(others):
        yield (
            "Held-out loss is plain cross-entropy under the default masks, which favours arms that "
            "trained on just that. Name tasks to judge another objective by its uses."
        )
    if compared:
        yield from _leak_notes(compared[0][1], by_loss)
    if marked := [arm for arm, result in compared if result.mark()]:
        yield (
            f"{len(marked)} of {len(compared)} runs, in {' and '.join(dict.fromkeys(marked))}, "
            "were made by other code than today's. force makes all the runs again."
        )


def _leak_notes(result: Manifest, by_loss: bool) -> Iterator[str]:
    """Yield what one run knows of leaks, which is the same for all."""
    if by_loss and result.metrics.get("leaks"):
        yield result.metrics["leaks"]
    if "downstream.csv" in result.outputs:
        table = result.table("downstream")
        if "unpaired" in table and table.unpaired.any():
            yield "Transfer may leak: the rows of two languages could not be paired."
        yield search_note(table)


def _runs_table(runs: Sequence[Run], metrics: Sequence[_Metric]) -> pd.DataFrame:
    rows, place = [], 0
    for run in runs:
        row: dict[str, Any] = {"arm": run.arm, "seed": run.seed, "state": "diverged"}
        if result := run.result:
            row["state"] = "made by other code" if result.mark() else "done"
            row |= {metric.name: metric.scores[place].mean for metric in metrics}
            row |= {name: result.metrics[name] for name in ("parameters", "steps")}
            row["training_seconds"] = round(seconds(result.metrics), 1)
            place += 1
        rows.append(row)
    return pd.DataFrame(rows).assign(folder=[portable(run.folder) for run in runs])


def compare_runs(
    runs: Sequence[Run],
    folder: Path,
    *,
    by_loss: bool = True,
    by_tasks: bool = True,
    varied: tuple[str, Mapping[str, float]] | None = None,
) -> Study:
    """Set each arm against the first that finished all its seeds.

    Without `by_loss` only the tasks count, as they must if the tokenizers differ. `varied` names
    the one number that the arms differ in, and gives each arm's value.
    """
    finished = [run for run in runs if run.result]
    results = [run.result for run in runs if run.result]
    failed = {run.arm for run in runs if not run.result}
    arms = [arm for arm in dict.fromkeys(run.arm for run in runs) if arm not in failed]
    metrics = [*_held_out_metrics(results)] if by_loss and results else []
    if by_tasks and results and all("downstream.csv" in result.outputs for result in results):
        metrics += _task_metrics(results)
    summary = _summarise(finished, metrics, arms)
    if varied:
        summary = summary.assign(varied=varied[0], value=summary.arm.map(varied[1]))
    verdict = "\n".join([*_conclude(summary), *_caveats(runs, arms, by_loss)])
    by_arm = {run.arm: [r.result for r in runs if r.result and r.arm == run.arm] for run in runs}
    return Study(summary, verdict, _runs_table(runs, metrics), by_arm, folder)


def plot_study(summary: pd.DataFrame) -> "Figure":
    """Show each arm's mean and its difference from the baseline, for each metric of the verdict.

    If the arms differ in one number, they are drawn against its value.
    """
    metrics = list(summary[summary.in_verdict.astype(bool)].groupby("metric", sort=False))
    if not metrics:
        raise InputError("No arm finished all its runs, so there is nothing to draw.")
    figure, grid = new_figure(len(metrics), 2, (9.4, 0.4 + 2.8 * len(metrics)), squeeze=False)
    for pair, (metric, rows) in zip(grid, metrics, strict=True):
        scale, unit, step = (1, "nats a token", "nats") if metric == LOSS else (100, "%", "points")
        words = str(metric)
        places = rows.value.to_numpy(float) if "value" in rows else np.arange(len(rows))
        for index, (axes, name) in enumerate(zip(pair, ("mean", "difference"), strict=True)):
            style, order = series_style(index), np.argsort(places)
            axes.vlines(
                places, *(scale * rows[f"{name}_{end}"] for end in ("low", "high")), style["color"]
            )
            values = scale * rows[name].fillna(0).to_numpy(float)
            line = "-" if "value" in rows else ""
            axes.plot(places[order], values[order], linestyle=line, linewidth=0.8, **style)
            _label_arms(axes, rows, places)
        pair[0].set(ylabel=f"Mean ({unit})")
        pair[0].set_title(plain(words[0].upper() + words[1:]), fontsize="medium")
        pair[1].set(ylabel=f"Difference ({step})")
        pair[1].set_title(plain(f"Against {rows.arm.iloc[0]}"), fontsize="medium")
        pair[1].axhline(0, color="black", linewidth=0.8)
    seeds = summary.seeds.iloc[0]
    figure.supxlabel(
        f"Bars are 95% intervals; {seeds} seed{'s' * int(seeds > 1)}", fontsize="small"
    )
    return figure


def _label_arms(axes: Any, rows: pd.DataFrame, places: Any) -> None:
    if "value" not in rows:
        slant = {"rotation": 20, "ha": "right"} if rows.arm.str.len().sum() > 36 else {}
        axes.set_xticks(places, [plain(arm) for arm in rows.arm], **slant)
        axes.set_xlim(-0.5, len(rows) - 0.5)
        return
    if places.min() > 0 and places.max() >= 4 * places.min():
        axes.set_xscale("log")
        axes.set_xticks([], minor=True)
    axes.set_xticks(places, [f"{value:g}" for value in places])
    axes.set_xlabel(plain(rows.varied.iloc[0]))
