"""An evaluation's files: its scores, its page, and where the classifier goes wrong."""

import base64
import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from nawah_lib.evaluate.kinds import SEVERAL
from nawah_lib.evaluate.scores import (
    METHODS,
    PREDICTION_COLUMNS,
    TEST,
    conclusion,
    plot_downstream,
    score_table,
    title,
)
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import PAGE_START, table_html
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.files import explain_disk_errors
from nawah_lib.runs.publish import (
    check_target,
    finish_publishing,
    publishing,
    publishing_file,
    set_aside,
)

if TYPE_CHECKING:
    import pandas as pd

_RESULT = "downstream"  # The kind of result that an evaluation's folder is
_SCORES = ("downstream.csv", "predictions.csv", "loss.csv")  # Which are costly to make again
_RUN = [*TEST, "method", "seed"]
_PREFERRED = ("finetune", "probe", "tfidf")
_COLUMNS = {
    "classes": ["label", "examples", "predicted", "precision", "recall", "f1"],
    "confusions": ["label", "prediction", "count", "share_of_label"],
    "errors": ["text", "label", "prediction", "confidence", "line", "row", "file"],
}


@contextmanager
def publishing_scores(out: Path, kept: Sequence[str | os.PathLike[str] | None]) -> Iterator[Path]:
    """Yield a folder to write an evaluation's files in, which then appear in `out`.

    `out` is replaced whole if it is new or an earlier evaluation. A folder of other things, or one
    that holds any of `kept`, gets the files one by one. Earlier scores that differ are set aside.
    """
    inputs = [path for path in kept if path]
    with explain_disk_errors(out), TemporaryDirectory() as temporary:
        finish_publishing(out)
        out.mkdir(parents=True, exist_ok=True)  # So that a wrong path fails before the work
        yield (made := Path(temporary))
        same, different, _ = filecmp.cmpfiles(out, made, _SCORES, shallow=False)
        try:
            check_target(out, _RESULT, inputs=inputs)
        except InputError:
            for name in different:
                set_aside(out / name, "holds other scores")
            for file in made.iterdir():
                with publishing_file(out / file.name, inputs=inputs) as copy:
                    shutil.copyfile(file, copy)
        else:
            repeated = same and same == [name for name in _SCORES if (out / name).exists()]
            with publishing(
                out, _RESULT, protect="" if repeated else "other scores", force=True
            ) as new:
                for file in made.iterdir():
                    shutil.copyfile(file, new / file.name)


def write_scores(
    folder: Path, table: "pd.DataFrame", predictions: "pd.DataFrame", with_examples: bool = False
) -> None:
    """Write the scores, the predictions, the figure, the error analysis and report.html.

    `predictions` has the columns of predictions.csv, and `text`. Each test's errors are those of
    one run: the fine-tune's first seed, which is the saved classifier, or else the next method.
    """
    import jinja2
    import pandas as pd

    write_csv(folder / "downstream.csv", table)
    write_csv(folder / "predictions.csv", predictions[PREDICTION_COLUMNS])
    save_figure(plot_downstream(table), figure := folder / "downstream.png")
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
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        page_start=PAGE_START,
        verdict=conclusion(table).splitlines(),
        figure=base64.b64encode(figure.read_bytes()).decode(),
        tests=tests,
        methods=METHODS,
        scores=table_html(score_table(table), max_rows=None),
        table=partial(_table, with_examples),
        with_examples=with_examples,
    )
    (folder / "report.html").write_text(page, "utf-8")


def _table(with_examples: bool, name: str, rows: "pd.DataFrame") -> str:
    hidden = ("row", "file") if with_examples else ("row", "file", "text")
    shown = [column for column in _COLUMNS[name] if column not in hidden]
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
