"""What an ablation's losses allow one to say, by the comparison that sweeps use too.

`runs` is `ablation.csv`. `losses` is `chunks.csv`, or `runs` for intervals that count only seeds.
"""

from collections.abc import Sequence

import pandas as pd

from nawah_lib.ablation.design import CONTROLS, NAMES
from nawah_lib.comparison import LOSS, NO_EFFECT, SUMMARY, compare, findings, loss_metric
from nawah_lib.runs.display import listed
from nawah_lib.verdicts import yes_or_no

_TIME_TOLERANCE = 0.1
_KEYS = ["model", "budget", "memory"]


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each arm's mean loss over the seeds, with its spread and its cost."""
    return runs.groupby(_KEYS, sort=False, as_index=False).agg(
        loss=("loss", "mean"),
        deviation=("loss", "std"),
        lowest=("loss", "min"),
        highest=("loss", "max"),
        steps=("steps", "first"),
        seconds=("seconds", "mean"),
    )


def compare_arms(losses: pd.DataFrame) -> pd.DataFrame:
    """Set each arm against the full memory, for each model and budget.

    Runs with one seed share their start, text and masks, so differences are taken seed by seed.
    An arm that diverged with any seed is left out.
    """
    losses = losses.assign(arm=losses.memory.astype(str).replace(NAMES))
    whole = losses.groupby(_KEYS).seed.transform("nunique") == losses.seed.nunique()
    metrics = [
        loss_metric(rows, f"{LOSS} ({model}, equal {budget})", model=model, budget=budget)
        for (model, budget), rows in losses[whole].groupby(["model", "budget"], sort=False)
    ]
    summary = compare(metrics, NAMES["full"]).reindex(columns=[*SUMMARY, "model", "budget"])
    # The runs' weights are not kept, but only the same ones give exactly the same loss.
    same = summary[summary.difference == 0]
    against = [f"{NAMES['full']} in the {model} model" for model in same.model]
    summary.update(same.assign(finding=NO_EFFECT, against=against)[["finding", "against"]])
    return summary


def gains(runs: pd.DataFrame, losses: pd.DataFrame) -> pd.DataFrame:
    """Return the full memory's gain over each other arm, with intervals that all hold at 95%.

    `time_ratio` is the other arm's training time over the full memory's.
    """
    found = compare_arms(losses).set_index(["model", "budget", "arm"])
    seconds, rows = runs.groupby(_KEYS, sort=False).seconds.mean().to_dict(), []
    for model, budget, arm in (key for key in seconds if key[2] != "full"):
        gap = found.reindex([(model, budget, NAMES.get(arm, arm))]).iloc[0]
        ratio = seconds[model, budget, arm] / seconds[model, budget, "full"]
        rows.append([model, budget, arm, *gap.filter(like="difference"), ratio])
    columns = ["model", "budget", "control", "gain", "low", "high", "time_ratio"]
    return pd.DataFrame(rows, columns=columns)


def conclude(
    runs: pd.DataFrame, losses: pd.DataFrame, passes: float, remarks: Sequence[str] = ()
) -> str:
    """Say whether the memory helps, by how much, and after how many `passes` over a language."""
    if (table := gains(runs, losses)).empty:
        return "\n".join(["Inconclusive: no run could be scored.", *remarks])
    *differences, scope = findings(compare_arms(losses))
    lines = [_answer(table, runs.seed.nunique()), *remarks, *differences]
    for row in table[table.gain.isna()].itertuples():
        lines.append(f"{row.control}: diverged in the {row.model} model, so there is no verdict.")
    ratios = table.time_ratio[table.budget == "time"]
    if ((ratios - 1).abs() > _TIME_TOLERANCE).any():
        lines.append(
            f"The controls trained {ratios.min():.2f} to {ratios.max():.2f} times as long as the "
            "memory, so the times were not equal. Use more steps or an idle machine."
        )
    scale = (
        f"The memory trained on {runs.tokens.min():,} tokens, "
        f"and read the scarcest language's text {passes:.2g} times."
    )
    if passes > 1:
        scale += " Tables can memorise text that repeats, which counts against them."
    rates = "The learning rates were not tuned by this study; rate_scale gives each arm its own."
    return "\n".join([*lines, f"{scope} {scale} {rates}"])


def _answer(table: pd.DataFrame, seeds: int) -> str:
    """Say in which cases the memory beats both controls. `table` is that of `gains`."""
    if seeds == 1:
        return "Inconclusive: one seed cannot tell a memory that helps from a lucky run."
    cases = table[table.control.isin(CONTROLS)].groupby(["model", "budget"], sort=False)
    signs = (cases.low.min() > 0).astype(int) - (cases.high.min() < 0)
    wins, losses = (
        listed([f"in the {model} model at equal {budget}" for model, budget in signs.index[found]])
        for found in (signs > 0, signs < 0)
    )
    if (word := yes_or_no(signs.tolist())) == "No":
        return "No: at this size the memory raises the error on unseen text."
    but = f", and it does worse than a control {losses}" if losses else ""
    if not wins:
        return f"{word}: at this size the memory does not clearly help{but}."
    where = "in every case tried" if word == "Yes" and len(signs) > 1 else wins
    return f"{word}: the memory lowers the error on unseen text {where}{but}."
