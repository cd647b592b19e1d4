"""The API's page lists names that exist, and its examples run as they are written."""

import importlib
import re

import pytest

import nawah_lib
from tests.pipeline.conftest import ROOT
from tests.pipeline.test_architecture import LAYERS

PAGE = (ROOT / "docs/api.md").read_text("utf-8")


@pytest.mark.release
def test_each_example_runs_by_itself_and_prints_something(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NAWAH_ROOT", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, {"__name__": "__main__"})
        assert capsys.readouterr().out, example


@pytest.mark.parametrize(
    "package", [n for n in LAYERS[: LAYERS.index("commands")] if n not in ("stages", "ablation")]
)
def test_each_package_has_an_example_and_the_names_that_it_lists(package):
    section = PAGE.split(f"\n## `{package}`\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \| (.*) \|$", section, re.MULTILINE)
    assert rows and "```python" in section
    for module, names in rows:
        home = importlib.import_module(f"nawah_lib.{module}")
        assert not [name for name in re.findall(r"`(\w+)`", names) if not hasattr(home, name)]
    exported = getattr(importlib.import_module(f"nawah_lib.{package}"), "__all__", ())
    assert not [name for name in exported if f"`{name}`" not in PAGE]


def test_each_name_that_a_notebook_starts_with_is_listed():
    assert all(getattr(nawah_lib, name) and f"`{name}`" in PAGE for name in nawah_lib.__all__)
