"""An evaluation's files: its scores, its page, and where the classifier goes wrong."""

import base64
import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jinja2
import pandas as pd

from nawah_lib.evaluate import scores
from nawah_lib.evaluate.card import describe_classifier
from nawah_lib.evaluate.kinds import KINDS, SEVERAL
from nawah_lib.evaluate.scores import TEST, plot_downstream
from nawah_lib.evaluate.verdict import conclusion
from nawah_lib.runs import publish
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import PAGE_START, direction, table_html
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.files import explain_disk_errors
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import stage_in

_RESULT, _AS_FILES = "downstream", "scores"  # The names of the result: as a folder, and in one
_SCORES = ("downstream.csv", "predictions.csv", "loss.csv")  # Which are costly to make again
_OTHER_FILES = ("downstream.json", "downstream.png", "report.html")
_RUN = [*TEST, "method", "seed"]
_PREFERRED = ("finetune", "probe", "router", "tfidf")
_COLUMNS = {
    "classes": ["label", "examples", "predicted", "precision", "recall", "f1"],
    "confusions": ["label", "prediction", "count", "share_of_label"],
    "errors": ["text", "label", "prediction", "confidence", "line", "row", "file", "wrong_words"],
}
_HEADINGS = {  # On the page, which leaves the other columns out
    "label": "Label",
    "predicted": "Times predicted",
    "precision": "Precision (%)",
    "recall": "Recall (%)",
    "f1": "F1 (%)",
    "share_of_label": "Share of the true label (%)",
    "confidence": "Confidence (%)",
    "line": "Line",
}


@contextmanager
def publishing_scores(out: Path, kept: Sequence[str | os.PathLike[str] | None]) -> Iterator[Path]:
    """Yield a folder to write an evaluation's files in, which then appear in `out`.

    `out` is replaced whole if it is new or an earlier evaluation. A folder of other things, or one
    that holds any of `kept`, gets the files as a set. Earlier scores that differ are set aside.
    """
    inputs = [path for path in kept if path]
    with explain_disk_errors(out), TemporaryDirectory() as temporary:
        if stage := stage_in(out):
            raise InputError(f"{out} holds the result of {stage.stage}. Name another folder.")
        for name in (*_SCORES, *_OTHER_FILES, *(f"{table}.csv" for table in _COLUMNS)):
            publish.refuse_inputs(out / name, inputs)
        out.mkdir(parents=True, exist_ok=True)  # So that a wrong path fails before the work
        (made := Path(temporary, "scores")).mkdir()
        yield made
        _publish(made, out, inputs)


def _publish(made: Path, out: Path, inputs: publish.Paths) -> None:
    files = {file.name: fingerprint_file(file) for file in made.iterdir() if file.is_file()}
    same = filecmp.cmpfiles(out, made, _SCORES, shallow=False)[0]
    differs = not same or same != [name for name in _SCORES if (out / name).exists()]
    try:
        publish.check_target(out, _RESULT, inputs=inputs)
        is_shared = bool(publish.written(out, _AS_FILES))
    except InputError:
        is_shared = True
    whole = publish.publishing(out, _RESULT, protect="other scores" * differs, force=True)
    with publish.building(out / _AS_FILES) if is_shared else whole as new:
        for name in files:
            shutil.copyfile(made / name, new / name)
        if is_shared:
            ours = publish.written(out, _AS_FILES) or publish.written(out, _RESULT)
            earlier = dict.fromkeys(files, "") | ours
            publish.publish_files(new, out, _AS_FILES, files, earlier, keep_old=differs)


def write_scores(
    folder: Path,
    table: pd.DataFrame,
    predictions: pd.DataFrame,
    with_examples: bool = False,
    model: str = "",
    classifiers: Sequence[Path] = (),
) -> None:
    """Write the scores, the predictions, the figure, the error analysis and report.html.

    `predictions` has the columns of predictions.csv, and `text`. Each test's errors are those of
    one run: the fine-tune's first seed, which is the saved classifier, or else the next method.
    The page gives the sentence `model`, and describes the saved `classifiers`.
    """
    write_csv(folder / "downstream.csv", table)
    write_csv(folder / "predictions.csv", predictions[scores.PREDICTION_COLUMNS])
    save_figure(plot_downstream(table), figure := folder / "downstream.png")
    tests = []
    for test, rows in predictions[predictions.kind != "retrieval"].groupby(TEST, sort=False):
        method = next(one for one in (*_PREFERRED, *rows.method) if (rows.method == one).any())
        rows = rows[rows.method == method]
        rows = rows[rows.seed == rows.seed.iloc[0]]
        about = {
            "title": scores.title(*map(str, test)),
            "texts": len(rows),
            "tags": KINDS[rows.kind.iloc[0]].tags,
        }
        tests.append({"run": rows[_RUN].iloc[0].to_dict(), **about, **_analyse(rows)})
    for name, columns in _COLUMNS.items():
        parts = [test[name].assign(**test["run"]) for test in tests]
        write_csv(folder / f"{name}.csv", pd.concat(parts) if parts else [], _RUN + columns)

    def shown(name: str, rows: pd.DataFrame, unit: str) -> str:
        quoted = {"text": "Text"} if with_examples else {}
        headings = {**quoted, **_HEADINGS, "examples": unit, "count": unit}
        if name != "classes":
            headings |= {"label": "True label", "prediction": "Predicted label"}
        names = [one for one in _COLUMNS[name] if one in headings]
        shares = {one: (100 * rows[one]).round(1) for one in names if "%" in headings[one]}
        markup = table_html(rows[names].assign(**shares).rename(columns=headings))
        return markup.replace("_", "_<wbr>")  # A long label may wrap between its words.

    source = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        page_start=PAGE_START,
        verdict=conclusion(table).splitlines(),
        model=model,
        classifiers={one.name: describe_classifier(one) for one in classifiers},
        figure=base64.b64encode(figure.read_bytes()).decode(),
        tests=tests,
        methods=scores.METHODS,
        scores=table_html(scores.score_table(table), max_rows=None),
        table=shown,
        table_html=table_html,
        tagged=_tagged,
        direction=direction,
        with_examples=with_examples,
    )
    (folder / "report.html").write_text(page, "utf-8")


def _tagged(row: Any) -> list[tuple[str, ...]]:
    """Return each word of a tagger's text, with its true and its predicted tag."""
    cells = (row.text, row.label, row.prediction)
    return list(zip(*(cell.split(" ") for cell in cells), strict=True))


def _analyse(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return one run's scores by class, its confusions and its errors, the worst first.

    The first two leave out the rows that leak, as every score does.
    """
    # A decision is a true and a predicted label: of a text, a word or one of a text's labels.
    kind, clean = KINDS[rows.kind.iloc[0]], rows[~rows.leaked]
    pairs = list(zip(clean.label, clean.prediction, strict=True))
    if kind.name == "multilabel":
        sets = [[set(side.split(SEVERAL)) - {""} for side in pair] for pair in pairs]
        pairs = [
            (one if one in true else None, one if one in given else None)
            for true, given in sets
            for one in sorted(true | given)
        ]
    elif kind.tags:
        pairs = [word for pair in pairs for word in zip(*map(str.split, pair), strict=True)]
    decisions = pd.DataFrame(pairs, columns=["label", "prediction"])
    label, prediction = decisions.label, decisions.prediction
    sides = {"examples": label, "predicted": prediction, "right": label[label == prediction]}
    counts = pd.DataFrame({name: side.value_counts() for name, side in sides.items()})
    counts = counts.fillna(0).astype(int).rename_axis("label").reset_index()
    classes = counts.assign(
        precision=counts.right / counts.predicted,
        recall=counts.right / counts.examples,
        f1=2 * counts.right / (counts.predicted + counts.examples),
    ).sort_values(["f1", "label"])
    confusions = decisions[label != prediction].value_counts().reset_index()
    examples = confusions.label.map(label.value_counts()).astype(int)
    confusions["share_of_label"] = confusions["count"] / examples
    wrong = rows[rows.label != rows.prediction]
    errors = wrong.sort_values("confidence", ascending=False, kind="stable")
    mistakes = [
        "; ".join(
            f"{word}: {true} → {given}" for word, true, given in _tagged(row) if true != given
        )
        for row in (errors.itertuples() if kind.tags else ())
    ]
    errors = errors.assign(wrong_words=mistakes or "")
    return {"classes": classes, "confusions": confusions, "errors": errors}
