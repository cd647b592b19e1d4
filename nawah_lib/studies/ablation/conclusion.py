"""What the ablation's numbers allow one to say."""

import numpy as np
import pandas as pd

CONTROLS = ("none", "one_row")
MEMORIES = (*CONTROLS, "full")
NAMES = {"none": "no memory", "one_row": "one row", "full": "full memory"}
WORTHWHILE = 0.05  # Nats a token
_TIME_TOLERANCE = 0.1


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return each arm's mean loss over the seeds, with its spread and its cost."""
    arms = table.groupby(["model", "budget", "memory"], sort=False)
    return arms.agg(
        loss=("loss", "mean"),
        deviation=("loss", "std"),
        lowest=("loss", "min"),
        highest=("loss", "max"),
        steps=("steps", "first"),
        seconds=("seconds", "mean"),
    ).reset_index()


def compare(table: pd.DataFrame) -> pd.DataFrame:
    """Return the full memory's gain over each control, with a 95% t interval.

    Runs with one seed share their start, text and masks, so differences are taken seed by seed.
    `time_ratio` is the control's training time over the full memory's.
    """
    from scipy.stats import t

    rows = []
    for (model, budget), runs in table.groupby(["model", "budget"], sort=False):
        losses = runs.pivot(index="seed", columns="memory", values="loss")
        seconds = runs.groupby("memory").seconds.mean()
        for control in CONTROLS:
            gains = losses[control] - losses["full"]
            margin = t.ppf(0.975, len(gains) - 1) * gains.sem() if len(gains) > 1 else np.nan
            rows.append(
                {"model": model, "budget": budget, "control": control, "gain": gains.mean()}
                | {"low": gains.mean() - margin, "high": gains.mean() + margin}
                | {"time_ratio": seconds[control] / seconds["full"]}
            )
    return pd.DataFrame(rows)


def conclude(table: pd.DataFrame, passes: float) -> str:
    """Say what the runs show, and at what scale; `passes` is over the training text."""
    lines = []
    for (model, budget), rows in compare(table).groupby(["model", "budget"], sort=False):
        gains = " and ".join(
            f"{row.gain:+.3f}"
            + ("" if np.isnan(row.low) else f" ({row.low:+.3f} to {row.high:+.3f})")
            + f" over {NAMES[row.control]}"
            for row in rows.itertuples()
        )
        line = f"{model.capitalize()}, equal {budget}: {_verdict(rows)} Its gain is {gains}."
        if budget == "time" and (abs(rows.time_ratio - 1) > _TIME_TOLERANCE).any():
            ratios = " and ".join(f"{ratio:.2f}" for ratio in rows.time_ratio)
            line += (
                f" The controls got {ratios} times its time, so this is no fair comparison: "
                "use more steps or an idle machine."
            )
        lines.append(line)
    seeds = table.seed.nunique()
    scale = (
        f"A gain is the fall in held-out loss, in nats a token, with its 95% interval over {seeds} "
        f"seed{'s' * (seeds > 1)}. The full memory trained on {table.tokens.min():,} tokens, or "
        f"{passes:.2g} passes over the text, and the result holds for that scale only."
    )
    if passes > 1:
        scale += " On text that repeats, tables can learn it by heart, which counts against them."
    return "\n".join([*lines, "", scale])


def _verdict(rows: pd.DataFrame) -> str:
    if rows.low.isna().any():
        return "one seed cannot tell an effect from chance."
    if (rows.low > 0).all():
        size = "by at least" if rows.gain.min() >= WORTHWHILE else "but by less than"
        return f"the memory beats both controls, {size} {WORTHWHILE}."
    if len(worse := rows[rows.high < 0]):
        return f"the memory is worse than {' and than '.join(worse.control.map(NAMES))}."
    return "a null result: the memory is not shown to beat both controls."
