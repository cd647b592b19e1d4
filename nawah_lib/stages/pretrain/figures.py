"""The loss curves."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nawah_lib.runs.figures import language_name, new_figure, plain, series_style


def plot_loss(training: pd.DataFrame, held_out: pd.DataFrame) -> Figure:
    """Show whether the model learns each language, from `train.csv` and `eval.csv`."""
    figure, (loss, accuracy) = new_figure(1, 2, size=(10, 3.6), sharex=True)
    window = max(1, len(training) // 50)
    smooth = training.loss.rolling(window, min_periods=1, center=True).mean()
    label = "Training" + (f" (mean of {window} steps)" if window > 1 else "")
    loss.plot(training.step, smooth, color="0.55", linewidth=1, label=label)
    for number, (language, rows) in enumerate(held_out.groupby("language", sort=False)):
        style = {
            "label": f"{plain(language_name(str(language)))}, held out",
            **series_style(number),
        }
        loss.plot(rows.step, rows.loss, **style)
        accuracy.plot(rows.step, rows.accuracy, **style)
    loss.set(xlabel="Step", ylabel="Loss at masked tokens (nats)")
    loss.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    loss.legend()
    accuracy.set(xlabel="Step", ylabel="Held-out masked tokens guessed right")
    accuracy.set_ylim(bottom=0)
    accuracy.yaxis.set_major_formatter(PercentFormatter(1.0))
    return figure
