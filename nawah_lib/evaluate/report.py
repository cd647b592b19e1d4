"""Where a classifier goes wrong: scores by class, confusions and its surest errors."""

import base64
from pathlib import Path
from typing import TYPE_CHECKING

from nawah_lib.evaluate.kinds import SEVERAL
from nawah_lib.evaluate.scores import METHODS, TEST, conclusion, title
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import PAGE_START, table_html

if TYPE_CHECKING:
    import pandas as pd

_RUN = [*TEST, "method", "seed"]
_PREFERRED = ("finetune", "probe", "tfidf")
_COLUMNS = {
    "classes": ["label", "examples", "predicted", "precision", "recall", "f1"],
    "confusions": ["label", "prediction", "count", "share_of_label"],
    "errors": ["text", "label", "prediction", "confidence", "line", "row", "file"],
}


def write_report(folder: Path, table: "pd.DataFrame", predictions: "pd.DataFrame") -> None:
    """Write classes.csv, confusions.csv, errors.csv and report.html.

    `predictions` has the columns of predictions.csv, and `text`. Each test is shown for one run:
    the fine-tune's first seed, which is the classifier that is saved, or else the next method.
    """
    import jinja2
    import pandas as pd

    tests = []
    for test, rows in predictions[predictions.kind != "retrieval"].groupby(TEST, sort=False):
        method = next(one for one in (*_PREFERRED, *rows.method) if (rows.method == one).any())
        rows = rows[rows.method == method]
        rows = rows[rows.seed == rows.seed.iloc[0]]
        wrong = rows[rows.label != rows.prediction]
        tests.append(
            {
                "run": rows[_RUN].iloc[0].to_dict(),
                "title": title(*map(str, test)),
                "texts": len(rows),
                "classes": _classes(decisions := _decisions(rows)),
                "confusions": _confusions(decisions),
                "errors": wrong.sort_values("confidence", ascending=False, kind="stable"),
            }
        )
    for name, columns in _COLUMNS.items():
        parts = [test[name].assign(**test["run"]) for test in tests]
        write_csv(folder / f"{name}.csv", pd.concat(parts) if parts else [], _RUN + columns)
    figure = folder / "downstream.png"
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        page_start=PAGE_START,
        verdict=conclusion(table).splitlines(),
        figure=base64.b64encode(figure.read_bytes()).decode() if figure.is_file() else "",
        tests=tests,
        methods=METHODS,
        table=_table,
    )
    (folder / "report.html").write_text(page, "utf-8")


def _table(name: str, rows: "pd.DataFrame") -> str:
    shown = [column for column in _COLUMNS[name] if column not in ("row", "file")]
    return table_html(rows[shown].round(3), max_rows=None)


def _decisions(rows: "pd.DataFrame") -> "pd.DataFrame":
    """Return a true and a predicted label for each text, each word or each of a text's labels."""
    import pandas as pd

    kind, pairs = rows.kind.iloc[0], list(zip(rows.label, rows.prediction, strict=True))
    if kind == "multilabel":
        sets = [[set(side.split(SEVERAL)) - {""} for side in pair] for pair in pairs]
        pairs = [
            (one if one in true else None, one if one in given else None)
            for true, given in sets
            for one in sorted(true | given)
        ]
    elif kind in ("tagging", "entities"):
        pairs = [
            word for true, given in pairs for word in zip(true.split(), given.split(), strict=True)
        ]
    return pd.DataFrame(pairs, columns=["label", "prediction"])


def _classes(decisions: "pd.DataFrame") -> "pd.DataFrame":
    import pandas as pd

    label, prediction = decisions.label, decisions.prediction
    sides = {"examples": label, "predicted": prediction, "right": label[label == prediction]}
    counts = pd.DataFrame({name: side.value_counts() for name, side in sides.items()})
    counts = counts.fillna(0).astype(int).rename_axis("label").reset_index()
    return counts.assign(
        precision=counts.right / counts.predicted,
        recall=counts.right / counts.examples,
        f1=2 * counts.right / (counts.predicted + counts.examples),
    ).sort_values(["f1", "label"])


def _confusions(decisions: "pd.DataFrame") -> "pd.DataFrame":
    counts = decisions[decisions.label != decisions.prediction].value_counts().reset_index()
    examples = counts.label.map(decisions.label.value_counts()).astype(int)
    return counts.assign(share_of_label=counts["count"] / examples)
