"""The README's commands run as written, and the manual agrees with the project."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from benchmarks import table
from benchmarks.__main__ import BENCHMARKS
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.pipeline.project import STAGES, profile_settings, settings_class
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.settings import StageSettings
from tests.pipeline.conftest import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("outputs/published/*.md")]
MAKE, OWN_CORPUS, BENCH = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)


@pytest.fixture
def checkout(nawah, tmp_path):
    nawah("init", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()  # `shell` has this environment active already.
    return tmp_path


def test_the_make_targets_install_and_then_run_their_command(shell):
    for line, wanted in zip(MAKE.splitlines(), ["nawah run", "pytest", "jupyter lab"], strict=True):
        *install, command = shell(line.replace("make", "make -nBs", 1), ROOT).stdout.splitlines()
        assert wanted in command and "constraints.txt" in "".join(install)


@pytest.mark.release
def test_the_experiment_of_ten_lines(checkout, monkeypatch, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    assert len([*filter(None, code.splitlines())]) <= 10
    monkeypatch.chdir(checkout)
    small = 'profile_settings("04_pretrain", "smoke").replace(tasks=[], max_steps=2)'
    exec(code.replace("PretrainSettings()", small), {"profile_settings": profile_settings})
    assert re.search(
        r"^pairs: .*held-out loss.* to .*\) nats", capsys.readouterr().out, re.MULTILINE
    )


@pytest.mark.release
def test_the_command_for_ones_own_corpus(shell, checkout):
    for path in checkout.glob("params/smoke/*.yaml"):  # So that it takes seconds
        (checkout / "params/wiki" / path.name).write_text(path.read_text().replace("smoke", "wiki"))
    (checkout / "data/ar").mkdir(parents=True)
    (arabic,), (english,) = (sample_corpora()[language] for language in ("ar", "en"))
    shutil.copy(arabic, checkout / "data/ar")
    texts = [json.loads(line)["text"] for line in Path(english).read_bytes().splitlines()[:100]]
    (checkout / "data/en.txt").write_text("\n".join(texts), encoding="utf-8")
    shell(f"bash -ec {shlex.quote(OWN_CORPUS)}", checkout)
    assert read_csv(checkout / "outputs/wiki/02_bins/bins.csv").documents.iloc[1] == 100
    assert (checkout / "outputs/wiki/04_pretrain/model/model.safetensors").is_file()


@pytest.mark.release
def test_the_bench_command(shell, checkout):
    pytest.importorskip("papermill_launcher", reason="`make setup` installs the launcher")
    printed = shell(f"bash -ec {shlex.quote(BENCH)}", checkout).stdout
    for words in ("20 steps", "5,993,600 parameters", "tokens/s", "peak memory", "10B tokens"):
        assert words in printed
    assert [path.name for path in checkout.glob("outputs/quick/*/[!.]*")] == ["bench.csv"]


def test_the_tables_show_the_stored_results():
    for path, text in table.pages(BENCHMARKS).items():
        assert path.read_text("utf-8") == text, "run python -m benchmarks --table-only"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("stage", "page"),
    list(
        zip(
            STAGES,
            ["tokenizer", "bins", "split", "pretrain", "ngram", "onebit", "tables"],
            strict=True,
        )
    ),
)
def test_a_notebooks_page_names_each_parameter(stage, page):
    text = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in (page, "corpus"))
    names = set(settings_class(stage).names()) - set(StageSettings.names())
    assert not [name for name in names if f"`{name}`" not in text]
