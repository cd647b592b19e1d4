"""Imports run one way, and what they need is declared and pinned."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
LAYERS = (
    *(
        "runs",
        "corpus",
        "tokenizer",
        "bins",
        "verdicts",
        "comparison",
        "training",
        "ngram",
        "pretrain",
    ),
    *("ablation", "onebit", "evaluate", "stages", "pipeline", "experiments", "commands", "cli"),
    *("__init__", "__main__"),
)
TORCH_FREE = LAYERS[:4]
HEAVY = {"torch", "transformers", "pandas", "numba", "matplotlib", "papermill", "sklearn"}


def imported_by(path):
    """Yield the full name of all that a file imports, inside functions too."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """(file, its layer, the parts of an imported name) for the whole library."""
    return [
        (
            path.relative_to(ROOT),
            path.relative_to(ROOT).parts[1].removesuffix(".py"),
            name.split("."),
        )
        for path in ROOT.glob("nawah_lib/**/*.py")
        for name in imported_by(path)
    ]


def loaded_by(code):
    """Return the top-level packages that a fresh interpreter holds after running `code`."""
    ending = "\nimport sys; print(*{name.split('.')[0] for name in sys.modules})"
    done = subprocess.run([sys.executable, "-c", code + ending], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def pins_of(name):
    lines = (ROOT / name).read_text().splitlines()
    pins = (line.split("==") for line in lines if not line.startswith("#"))
    return {canonicalize_name(name): version for name, version in pins}


def test_a_package_imports_only_those_before_it(imports):
    ours = [(path, layer, name[1]) for path, layer, name in imports if name[0] == "nawah_lib"]
    assert len(ours) > 100
    assert not [one for one in ours if LAYERS.index(one[2]) > LAYERS.index(one[1])]


def test_no_files_import_each_other_in_a_cycle(imports):
    files = {".".join(p.with_suffix("").parts).removesuffix(".__init__"): p for p, _, _ in imports}
    graph = {}
    for path, _, name in imports:
        if found := files.get(".".join(name)) or files.get(".".join(name[:-1])):
            graph.setdefault(path, set()).add(found)
    assert len(graph) > 50
    TopologicalSorter({path: found - {path} for path, found in graph.items()}).prepare()


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/**/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_imports_from_two_levels_only(path):
    assert not re.findall(r"(?:from|import) (nawah_lib\.\w+\.[\w.]+)", path.read_text("utf-8"))


def test_the_first_four_packages_never_import_torch(imports):
    assert not [path for path, layer, name in imports if layer in TORCH_FREE and name[0] == "torch"]
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for layer in TORCH_FREE
        for path in ROOT.glob(f"nawah_lib/{layer}/**/[a-z]*.py")
    ]
    assert "torch" not in loaded_by(f"import {', '.join(modules)}")


def test_the_help_imports_none_of_the_library():
    code = "from nawah_lib.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass"
    assert not loaded_by(code) & {*HEAVY, "pydantic", "numpy", "yaml"}


def test_every_command_explains_itself_without_a_heavy_import():
    code = """
from nawah_lib.cli import COMMANDS, main
for name in COMMANDS:
    try: main([name, '--help'])
    except SystemExit as stop: assert stop.code == 0
"""
    assert not loaded_by(code) & HEAVY


def test_each_imported_package_is_a_declared_dependency(imports):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    features = (line for name in extras.keys() - {"test", "bench"} for line in extras[name])
    lines = [*project["dependencies"], *features]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    providers = metadata.packages_distributions()
    # Python 3.14 has `compression`, and torch brings Triton along where there is CUDA.
    known = {*sys.stdlib_module_names, "nawah_lib", "compression", "triton"}
    undeclared = {
        name[0]
        for _, _, name in imports
        if name[0] not in known
        and not declared & {canonicalize_name(one) for one in providers.get(name[0], [name[0]])}
    }
    assert not undeclared


def test_each_dependency_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = pins_of("constraints.txt")
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            if wanted.name != "nawah":
                assert pins[canonicalize_name(wanted.name)] in wanted.specifier, wanted


def test_each_lower_bound_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = pins_of("constraints-lowest.txt")
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            for bound in (one for one in wanted.specifier if one.operator in (">=", "==")):
                assert bound.operator == ">=", wanted
                assert f"{pins[canonicalize_name(wanted.name)]}.".startswith(f"{bound.version}.")


@pytest.mark.release
def test_training_needs_neither_jupyter_nor_megatron(tmp_path):
    absent = [
        *("IPython", "ipykernel", "jupyter_client", "nbclient", "nbformat", "papermill", "zmq"),
        *("megatron", "gigatoken", "gguf", "tenacity", "morfessor", "bs4", "mistune", "turbohtml"),
    ]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))  # Importing one now fails.
import benchmarks.gpu, benchmarks.baseline
from nawah_lib.cli import main
short = ["--max-steps", "2"]
assert main(["pretrain", "--profile", "smoke", "--run-dir", {str(tmp_path)!r}, *short]) == 0
"""
    assert "torch" in loaded_by(code)
    assert (tmp_path / "04_pretrain/model/model.safetensors").is_file()
