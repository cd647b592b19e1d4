"""What a report may show of a stage or a notebook: rule 5, for the user's text and code."""

import ast
import json
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse, takewhile
from typing import Any

from nawah_lib.pipeline.executed import Notebook, Status, run_status
from nawah_lib.pipeline.project import HIDDEN, settings_class, template_root, without_own_text
from nawah_lib.runs.code import checkout_git
from nawah_lib.runs.files import project_root
from nawah_lib.runs.manifest import Manifest, is_sample, makers
from nawah_lib.runs.parameters import assignment, assignments
from nawah_lib.runs.privacy import public
from nawah_lib.runs.settings import flat_settings

_QUOTED = ("text", "prompts", "sentences", "examples")  # Parameters whose values are examples
# The parameters by which our notebooks, the examples among them, are given the user's text
_OF_TEXT = (
    "corpora",
    "valid_corpora",
    "train_data",
    "valid_data",
    "tasks",
    "pairs",
    "csv",
    "queries",
)
_PARAMETER_CELLS = {"parameters", "injected-parameters"}
_LAB_ONLY = "not-in-report"  # The tag of a cell that speaks to whoever runs the notebook
_PREPARED = re.compile(r"^Writing to (.+) \(seed \d+\)\.$", re.MULTILINE)  # As `prepare` says

Cells = Iterator[dict[str, Any]]


def own_examples(stage: str, values: Mapping[str, Any]) -> list[str]:
    """Name the parameters in which the user gave example texts of their own."""
    fields = settings_class(stage).fields()
    return [n for n in _QUOTED if n in fields and values.get(n) and values[n] != fields[n].default]


def shown_parameters(stage: str, values: Mapping[str, Any], with_examples: bool) -> dict[str, Any]:
    """Return a stage's parameters as others may see them, with `HIDDEN` for those they may not."""
    values = without_own_text(stage, flat_settings(values))
    quoted = {
        name: values[name] if with_examples else HIDDEN for name in own_examples(stage, values)
    }
    return public(values) | quoted


def with_makers(manifests: Iterable[Manifest], names: str = ".*") -> list[Manifest]:
    """Return the stages and all that they read, in any run, each after those that it reads.

    Only the inputs whose names match the regular expression `names` are followed.
    """
    seen = set()

    def visit(found: Iterable[Manifest]) -> Iterator[Manifest]:
        for manifest in found:
            if (folder := manifest.folder.resolve()) not in seen:
                seen.add(folder)
                for name in filter(re.compile(names).fullmatch, manifest.inputs):
                    yield from visit(makers(manifest, name))
                yield manifest

    return list(visit(manifests))


def first_inputs(manifest: Manifest, names: str = ".*") -> Iterator[Mapping[str, Any]]:
    """Yield each path that this stage or one before it read and no stage wrote, as an input."""
    for stage in with_makers([manifest], names):
        for name in filter(re.compile(names).fullmatch, stage.inputs):
            for pattern in stage.inputs[name]["patterns"]:
                single = stage.inputs[name] | {"patterns": [pattern]}
                if not makers(replace(stage, inputs={name: single}), name):
                    yield single


def is_only_sample(status: Status) -> bool:
    """Tell whether all that a stage has read came with Nawah, so that it quotes nothing private."""
    manifest = status.manifest
    # What a stale stage read may have been replaced by the sample since.
    if not manifest or status.state != "done":
        return False
    if HIDDEN in shown_parameters(status.stage, manifest.settings, False).values():
        return False
    return all(map(is_sample, first_inputs(manifest)))


def may_quote(notebook: Notebook) -> bool:
    """Tell whether a notebook was given text, or prepared a stage that may have read some."""
    given = [assignments(_source(c))[0] for c in notebook["cells"] if _sets_parameters(c)]
    if any(map(ChainMap(*reversed(given)).get, _OF_TEXT)):
        return True
    outputs = (one for cell in notebook["cells"] for one in cell.get("outputs", ()))
    for written in set(_PREPARED.findall("".join(one.get("text", "") for one in outputs))):
        folder = project_root() / written
        runs = [folder.parent, *folder.parent.glob("sweep/runs/*/seed-*")]
        made = [one for run in runs for one in run_status(run) if one.folder.name == folder.name]
        if {is_only_sample(one) for one in made if one.manifest} != {True}:
            return True
    return False


def stage_cells(notebook: Notebook, stage: str, with_examples: bool) -> Cells:
    """Yield what a run's report shows of a stage's notebook.

    No code is shown but Nawah's own, since any other may hold a key. From the user's first cell
    on, any cell may print their text, so those outputs take `with_examples`.
    """
    name = f"notebooks/{stage}.ipynb"
    is_checkout = template_root() == project_root()  # Its packaged notebooks are the user's.
    text = (is_checkout and checkout_git("show", f"HEAD:{name}")) or (
        template_root() / name
    ).read_bytes()
    stock = ["".join(cell["source"]) for cell in json.loads(text)["cells"]]
    code = (one for one in notebook["cells"] if one["cell_type"] == "code")
    quotable = takewhile(lambda one: _sets_parameters(one) or _source(one) in ("", *stock), code)
    printing = notebook["cells"] if with_examples else [*filterfalse(_sets_parameters, quotable)]
    return _cells(notebook, lambda source: source * (source in stock and not is_checkout), printing)


def own_cells(notebook: Notebook, with_outputs: bool, with_code: bool) -> Cells:
    """Yield what is shown of any notebook. Without `with_code`, its code is only its functions."""
    return _cells(notebook, str if with_code else _definitions, notebook["cells"] * with_outputs)


def _cells(notebook: Notebook, code: Callable[[str], str], printing: list[Any]) -> Cells:
    for cell in notebook["cells"]:
        if _LAB_ONLY not in cell["metadata"].get("tags", []):
            source = _source(cell) if cell["cell_type"] == "markdown" else code(_source(cell))
            outputs = cell.get("outputs", []) if cell in printing else []
            yield cell | {"source": source, "outputs": outputs}


def _source(cell: Mapping[str, Any]) -> str:
    return "".join(cell["source"])


def _sets_parameters(cell: Mapping[str, Any]) -> bool:
    return bool(_PARAMETER_CELLS.intersection(cell["metadata"].get("tags", [])))


def _definitions(source: str) -> str:
    """Return a cell's functions and classes, less the texts in a class, which may be keys."""
    found, lines = [], source.split("\n")
    with suppress(SyntaxError):  # A cell with IPython's magics
        for node in ast.parse(source).body:
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if (value := assignment(member)) and "'" in ast.unparse(value[1]):
                    for line in range(member.lineno - 1, member.end_lineno or 0):
                        lines[line] = f"    {value[0]} = {HIDDEN}" * (line < member.lineno)
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min(one.lineno for one in [node, *node.decorator_list])
                found.append("\n".join(lines[first - 1 : node.end_lineno]))
    return "\n\n\n".join(found)
