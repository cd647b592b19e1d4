"""The commands that make a run again, in an empty folder on a machine with nothing installed."""

import ast
import json
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from nawah_lib.pipeline.executed import Notebook, read_executed
from nawah_lib.pipeline.project import profile_settings, read_params, settings_class, template_root
from nawah_lib.runs.code import checkout_git, current_code
from nawah_lib.runs.display import listed
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import portable, project_root
from nawah_lib.runs.manifest import Manifest, makers
from nawah_lib.runs.settings import describe_changes, flat_settings

_EDITING = """import nbformat
from nbformat.v4 import new_code_cell
from nawah_lib.pipeline.project import template_root
book = nbformat.read(template_root() / {path!r}, 4)
{edits}nbformat.write(book, {path!r})"""


def script(manifests: Iterable[Manifest]) -> list[str]:
    """Return the commands for these stages and for all that they read, in any run."""
    commands: list[str] = []
    installed: list[str] = []
    edits: dict[str, list[str]] = {}  # Of each notebook, as the commands so far leave it
    files: dict[str, str] = {}
    for manifest in with_makers(manifests):
        if (wanted := _installing(manifest)) != installed:
            commands += (installed := wanted)
        for name, text in manifest.sources:
            if name and not Path(name).is_absolute() and files.get(name) != text:
                folder = shlex.quote(str(Path(name).parent))
                commands.append(_feeding(f"mkdir -p {folder} && cat > {shlex.quote(name)}", text))
                files[name] = text
        notebook = read_executed(manifest.folder)
        own = _edits(manifest, notebook) if notebook else []
        if own != edits.get(manifest.stage, []):
            path, edits[manifest.stage] = f"notebooks/{manifest.stage}.ipynb", own
            program = _EDITING.format(path=path, edits="".join(f"{edit}\n" for edit in own))
            commands.append(_feeding("python -", program))
        missing = [*manifest.functions, *manifest.settings.get("user_parameters", ())]
        if missing and not notebook:
            commands.append(
                f"# Made in a live notebook or a script, with its author's {listed(missing)!r}. "
                "Put that code in the notebook first, or this makes another result."
            )
        commands.append(command(manifest))
    return commands


def with_makers(manifests: Iterable[Manifest]) -> list[Manifest]:
    """Return the stages, each after those that wrote its inputs."""
    seen, ordered = set(), []

    def visit(manifest: Manifest) -> None:
        if (folder := manifest.folder.resolve()) not in seen:
            seen.add(folder)
            for name in manifest.inputs:
                for maker in makers(manifest, name):
                    visit(maker)
            ordered.append(manifest)

    for manifest in manifests:
        visit(manifest)
    return ordered


def command(manifest: Manifest) -> str:
    """Return the command that builds one stage with its recorded settings."""
    values = flat_settings(manifest.settings)
    if read_executed(manifest.folder):
        values |= manifest.replaced  # Its cells will replace them again.
    if values.get("max_minutes") and "steps" in manifest.metrics:
        values |= {"max_minutes": 0.0, "max_steps": manifest.metrics["steps"]}
    words = [manifest.stage, *run_options(values["profile"], manifest.folder.parent)]
    return shlex.join(["nawah", "run", *words, *parameter_options(manifest.stage, values)])


def run_options(profile: str, run_dir: Path) -> list[str]:
    """Return `--profile` and `--run-dir`. A profile of the user's own is not in a new project."""
    return ["--profile", _packaged(profile), "--run-dir", portable(run_dir)]


def _packaged(profile: str) -> str:
    return profile if profile in ("smoke", "wiki", "full") else "quick"


def parameter_options(
    stage: str, values: Mapping[str, Any], prefix: str = "", without: Collection[str] = ()
) -> list[str]:
    """Return `-p` for each value but those that are the default in any project."""
    profile = _packaged(values["profile"])
    blank = settings_class(stage).model_construct()
    usual = [blank.model_dump(mode="json", by_alias=True, warnings=False)]
    with suppress(InputError):  # This project's notebook or profile may be amiss by now.
        usual.append(profile_settings(stage, profile).parameters())
    params = template_root() / "params" / profile / f"{stage}.yaml"
    preset = read_params(params) if params.is_file() else {}
    words = []
    for name, value in values.items():
        differs = name in preset or any(describe_changes(one, {name: value}) for one in usual)
        if (differs or name not in usual[0]) and name not in ("profile", *without):
            words += ["-p", prefix + name, json.dumps(value, ensure_ascii=False)]
    return words


def _installing(manifest: Manifest) -> list[str]:
    versions = dict(manifest.versions)
    python, version = versions.pop("python", "3.11"), versions.pop("nawah", "0.1.0")
    commit, dirty, _ = manifest.origin.get("commit", "").partition("-dirty")
    extra = "[teacher]" if manifest.settings.get("teacher") else ""
    notes = [f"Python {python}."]
    if not commit:
        nawah = shlex.quote(f"nawah-{version}-py3-none-any.whl{extra}")
        notes.append("Its commit was not recorded: use the wheel that the author had.")
    elif url := manifest.origin.get("url"):
        nawah = shlex.quote(f"nawah{extra} @ git+{url}@{commit}")
    else:
        nawah = f'"nawah{extra} @ git+$NAWAH_URL@"{shlex.quote(commit)}'
        notes.append("Set NAWAH_URL to the address of Nawah's repository, https://… or file://….")
    notes += ["The author's library had changes that this commit lacks."] * bool(dirty)
    pins = shlex.join(f"{name}=={one.partition('+')[0]}" for name, one in versions.items())
    return ["# " + " ".join(" ".join(notes).split()), f"pip install {nawah} {pins}", "nawah init ."]


def _feeding(program: str, text: str) -> str:
    """Return a command that is given a text as it is."""
    end = "END"
    while end in text:
        end += "_"
    return f"{program} <<'{end}'\n{text.removesuffix(chr(10))}\n{end}"


def _stock_cells(manifest: Manifest) -> list[Any] | None:
    """Return the cells of the notebook that `nawah init` would give; None if they are not known."""
    path = f"notebooks/{manifest.stage}.ipynb"
    same_nawah = {code["library"] for code in manifest.code} == {current_code()["library"]}
    if same_nawah and template_root() != project_root():  # In a checkout, it is the edited one.
        return json.loads((template_root() / path).read_bytes())["cells"]
    commit = manifest.origin.get("commit", "").removesuffix("-dirty")
    text = commit.isalnum() and checkout_git("show", f"{commit}:{path}")
    return json.loads(text)["cells"] if text else None


def _edits(manifest: Manifest, notebook: Notebook) -> list[str]:
    """Return Python that gives a new project's notebook the code of the executed one."""
    cells = [one for one in notebook["cells"] if "injected-parameters" not in _tags(one)]
    added = "".join(f"\n{line}" for line in _own_parameters(manifest.stage, cells))
    if (stock := _stock_cells(manifest)) is None:
        if not (added or manifest.functions or manifest.replaced):
            return []
        new = [_new_cell(one) for one in cells if one["cell_type"] == "code"]
        return [f"book.cells = [{', '.join(new)}]"]
    edits = [
        f"book.cells[{place}].source += {_literal(added)}"
        for place, cell in enumerate(stock)
        if added and "parameters" in _tags(cell)
    ]
    before, after = _code(stock), _code(cells)
    places, new = [*before, len(stock)], [_new_cell(cells[place]) for place in after]
    changes = SequenceMatcher(None, [*before.values()], [*after.values()], False).get_opcodes()
    for kind, start, stop, first, last in reversed(changes):
        if kind != "equal":
            span = f"{places[start]}:{places[stop - 1] + 1 if stop > start else places[start]}"
            edits.append(f"book.cells[{span}] = [{', '.join(new[first:last])}]")
    return edits


def _tags(cell: Mapping[str, Any]) -> list[str]:
    return cell["metadata"].get("tags", [])


def _code(cells: Sequence[Any]) -> dict[int, str]:
    """Return each code cell's text by its place. The parameters' values count as settings."""
    return {
        place: "" if "parameters" in _tags(cell) else text
        for place, cell in enumerate(cells)
        if cell["cell_type"] == "code" and (text := "".join(cell["source"]).strip())
    }


def _own_parameters(stage: str, cells: Sequence[Any]) -> Iterator[str]:
    """Yield the lines of the parameters cell that set names of the user's."""
    for source in ("".join(one["source"]) for one in cells if "parameters" in _tags(one)):
        for node in ast.parse(source).body:
            names = {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}
            if not names & {*settings_class(stage).names()}:
                yield ast.unparse(node)


def _new_cell(cell: Mapping[str, Any]) -> str:
    tags = ", metadata={'tags': ['parameters']}" * ("parameters" in _tags(cell))
    return f"new_code_cell({_literal(''.join(cell['source']))}{tags})"


def _literal(text: str) -> str:
    """Write a string in Python, with its lines as lines."""
    escaped = text.replace("\\", "\\\\").replace("'''", r"\'\'\'").replace("\r", r"\r")
    return f"'''\\\n{escaped}\n'''"
