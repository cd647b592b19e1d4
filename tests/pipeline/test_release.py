"""Nawah installed elsewhere, with nothing from the checkout, gives the same run again."""

import re
import site
import sys
import venv
import zipfile
from shlex import quote

import nbformat
import pandas as pd
import pytest

from nawah_lib.pipeline.project import STAGES
from tests.pipeline.conftest import ROOT

pytestmark = pytest.mark.release

PIP = "python -m pip --quiet"
OFFLINE = "--no-deps --no-index --no-build-isolation"
TIMINGS = re.compile(r"second|time_ratio|memory_gib|_per_s$")


@pytest.fixture(scope="module")
def install(shell, tmp_path_factory):
    """Install Nawah in a new environment that borrows this one's other packages, and `init`."""

    def run(source):
        folder = tmp_path_factory.mktemp("elsewhere")
        venv.create(folder / "env", symlinks=True)
        packages = next(folder.glob("env/lib/python*/site-packages"))
        # A folder named here is searched, but its own .pth files, and so the checkout, are not.
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        programs = folder / "env/bin"
        shell(f"{PIP} install {OFFLINE} --ignore-installed {quote(source)}", folder, programs)
        code = "import sys, nawah_lib; print(nawah_lib.__path__[0], *sys.path, sep=chr(10))"
        library, *path = shell(f"python -c '{code}'", folder, programs).stdout.splitlines()
        assert library == str(packages / "nawah_lib") and str(ROOT) not in path
        (folder / "empty").mkdir()
        shell("nawah init .", folder / "empty", programs)
        return folder / "empty", programs

    return run


@pytest.fixture(scope="module")
def wheel(shell, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shell(f"{quote(sys.executable)} -m hatchling build -t wheel -d {quote(str(folder))}", ROOT)
    return next(folder.glob("nawah-*.whl"))


@pytest.fixture(scope="module")
def from_wheel(install, wheel):
    return install(str(wheel))


@pytest.fixture(scope="module")
def second_run(shell, from_wheel):
    """The smoke profile again: from the wheel, and with every cell run twice."""
    root, programs = from_wheel
    for path in root.glob("notebooks/*.ipynb"):
        notebook, cells = nbformat.read(path, as_version=4), []
        for cell in notebook.cells:
            cells.append(cell)
            if cell.cell_type == "code" and not cell.metadata.get("tags"):
                cells.append(nbformat.v4.new_code_cell(cell.source))
        notebook.cells = cells
        nbformat.write(notebook, path)
    shell("nawah run --profile smoke", root, programs)
    return root / "outputs/smoke"


def test_the_wheel_shadows_nothing(wheel):
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.split("/")[0] for name in archive.namelist()}
        (record,) = tops - {"nawah_lib"}
        scripts = archive.read(f"{record}/entry_points.txt").decode()
    assert re.findall(r"^(\S+) =", scripts, re.MULTILINE) == ["nawah"]


def test_the_wheel_scores_a_task_with_its_own_encoder_and_no_network(shell, from_wheel, tmp_path):
    rows = "".join(f"{word} {n},{word}\n" for n in range(20) for word in ("invoice", "parcel"))
    (tmp_path / "my.csv").write_text(f"text,label\n{rows}")
    # An empty cache, and a Hub that is switched off, leave only what the wheel holds.
    offline = f"HF_HUB_OFFLINE=1 HF_HOME={quote(str(tmp_path / 'cache'))}"
    command = "nawah evaluate --tasks my.csv --methods finetune --epochs 1 --seeds 1"
    shell(f"{offline} {command}", tmp_path, from_wheel[1])
    scores = pd.read_csv(tmp_path / "outputs/evaluate/pretrained/my/downstream.csv")
    assert scores.accuracy.item() > 0.8
    shell(f"{offline} nawah export pretrained -o onnx --int8", tmp_path, from_wheel[1])
    (tmp_path / "routes.csv").write_text("label,text\ninvoice,my bill\nparcel,a package\n")
    shell(
        f"{offline} nawah predict onnx my.csv --routes routes.csv -o out.csv",
        tmp_path,
        from_wheel[1],
    )
    routed = pd.read_csv(tmp_path / "out.csv")
    assert list(routed.best_label) == list(routed.label)


@pytest.mark.parametrize("stage", list(STAGES))
def test_two_runs_with_one_seed_give_identical_csvs(smoke, second_run, stage):
    folders = (smoke / "outputs/smoke" / stage, second_run / stage)
    first, second = ({path.name: untimed(path) for path in one.glob("*.csv")} for one in folders)
    assert first and first == second


def untimed(path):
    """Return a CSV's text without its timings, and without rows that depend on a time limit."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    if "budget" in table:
        table = table[table.budget != "time"]
    return table[[name for name in table if not TIMINGS.search(name)]].to_csv()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_gives_a_working_project(shell, install, from_wheel):
    root, programs = install(f"git+{ROOT.as_uri()}")
    assert sorted(path.stem for path in root.glob("notebooks/*.ipynb")) == list(STAGES)
    ours, theirs = (
        {p.name for p in top.glob("notebooks/examples/*.ipynb")} for top in (ROOT, root)
    )
    assert "router.ipynb" in theirs and theirs == ours
    packages = (next(top.parent.glob("lib/*/*/nawah_lib")) for top in (programs, from_wheel[1]))
    from_git, built = (
        {one.relative_to(top) for one in top.rglob("*.*") if "__pycache__" not in one.parts}
        for top in packages
    )
    assert from_git == built  # So it also runs all that the wheel does.
    shell("nawah run 02 --profile smoke", root, programs)
    assert (root / "outputs/smoke/02_bins/ar.bin").stat().st_size > 1000
