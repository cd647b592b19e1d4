"""The real notebooks and profiles, read but not executed."""

import json
import re

import nbformat
import pytest
from click.testing import CliRunner

from nawah_lib.pipeline.project import (
    STAGES,
    notebook_defaults,
    notebook_path,
    profile_settings,
    read_params,
    settings_class,
    template_root,
)
from nawah_lib.runs.settings import StageSettings

PROFILES = ("smoke", "quick", "wiki", "full")
each_stage = pytest.mark.parametrize("stage", list(STAGES))


def test_there_is_a_notebook_for_each_stage_and_a_yaml_in_each_profile():
    root = template_root()
    assert sorted(path.stem for path in root.glob("notebooks/*.ipynb")) == list(STAGES)
    for profile in PROFILES:
        assert sorted(path.stem for path in root.glob(f"params/{profile}/*")) == list(STAGES)


@each_stage
def test_a_notebooks_parameters_are_the_defaults_and_the_quick_profile(stage):
    settings = settings_class(stage)
    given = notebook_defaults(notebook_path(stage))
    assert sorted(given) == sorted(settings.names())
    assert settings(**given) == settings() == profile_settings(stage, "quick")


@each_stage
@pytest.mark.parametrize("profile", PROFILES)
def test_each_yaml_is_valid_and_means_the_same_to_papermill(stage, profile):
    from papermill.iorw import read_yaml_file

    path = template_root() / "params" / profile / f"{stage}.yaml"
    values = read_yaml_file(str(path))
    assert values == read_params(path)
    assert (values["run_dir"], values["profile"]) == (f"outputs/{profile}", profile)
    settings = settings_class(stage)(**values)
    assert settings == profile_settings(stage, profile)
    assert all(needed < stage for needed in settings.needs())
    # This is how settings reach a kernel, and how they come back from a manifest.
    assert (
        type(settings)(**json.loads(json.dumps(settings.recorded())), run_dir=values["run_dir"])
        == settings
    )


@each_stage
def test_help_notebook_lists_every_parameter_with_its_help(stage):
    from papermill.cli import papermill

    result = CliRunner().invoke(papermill, ["--help-notebook", str(notebook_path(stage))])
    assert result.exit_code == 0
    entries = re.split(r"\n  (?=\w+: )", result.output)[1:]
    listed = {entry.partition(":")[0]: entry for entry in entries}
    assert sorted(listed) == sorted(settings_class(stage).names())
    cell = next(cell for cell in read(stage).cells if "parameters" in cell.metadata.get("tags", []))
    for name, entry in listed.items():
        line = next(line for line in cell.source.splitlines() if line.startswith(f"{name}:"))
        help_text = line.partition("  # ")[2]
        assert len(help_text) > 5 and entry.strip().endswith(help_text), name
        assert "Unknown type" not in entry, name


@each_stage
def test_a_parameters_help_is_its_fields_description(stage):
    cell = next(cell for cell in read(stage).cells if "parameters" in cell.metadata.get("tags", []))
    given = dict(re.findall(r"^(\w+): .*?  # (.*)$", cell.source, re.MULTILINE))
    fields = settings_class(stage).fields()
    # These four do something else in each notebook, which may say what.
    names = set(fields) - set(StageSettings.names())
    assert {name: given[name] for name in names} == {
        name: fields[name].description for name in names
    }


@each_stage
def test_a_notebook_reads_its_settings_once_and_leads_with_a_dozen_parameters_at_most(stage):
    parameters, *code = (cell.source for cell in read(stage).cells if cell.cell_type == "code")
    assert "".join(code).count("from_notebook(") == 1
    first, *groups = parameters.split("\n\n")
    assert len(re.findall(r"^\w+:", first, re.MULTILINE)) <= 12
    assert groups and all(group.startswith("# ") for group in groups)


def test_07s_dict_is_read_and_then_no_longer_hides_the_builtin(tmp_path):
    cells = [cell.source for cell in read("07_tables").cells if cell.cell_type == "code"]
    exec(cells[0], namespace := {})
    for name in ("first", "second"):
        namespace["dict"] = path = str(tmp_path / name)
        for _ in range(2):  # As when the cell is run again
            assert settings_class("07_tables").from_notebook(namespace).dictionary == path
            assert eval("dict(a=1)", namespace) == {"a": 1}


@each_stage
def test_a_notebook_is_valid_opens_with_its_question_and_stores_no_outputs(stage):
    notebook = read(stage)
    nbformat.validate(notebook)
    first = notebook.cells[0]
    assert first.cell_type == "markdown" and first.source.startswith(f"# {stage[:2]}")
    assert "?" in first.source
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert code[0].source.startswith("# Parameters")
    assert not any(cell.outputs or cell.execution_count for cell in code)


def read(stage):
    return nbformat.read(notebook_path(stage), as_version=4)
