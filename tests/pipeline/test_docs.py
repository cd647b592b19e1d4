"""The commands and code of the manual run as written, and its pages agree with the project."""

import io
import json
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
import yaml

from benchmarks import table
from benchmarks.harness import LIMIT
from docs import references
from nawah_lib import cli
from nawah_lib.corpus import sample_corpora
from nawah_lib.onebit.standin import Shape, write_random_model
from nawah_lib.pipeline.project import profile_settings
from nawah_lib.runs import read_csv, write_csv
from tests.pipeline.conftest import ROOT

README = ROOT / "README.md"
NAV = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["nav"]
MANUAL = [ROOT / "docs" / name for name in NAV if isinstance(name, str)]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("outputs/published/*.md")]
# Blocks that have tests of their own: three below, and the tagger's in test_kinds.py
ELSEWHERE = ("make run", "papermill", "print(sweep(", 'load_predictor("tagger")')
# Changes to the smoke profile, which stands in for the others, so that each command takes a moment
SMALL = {
    "04_pretrain": {"max_steps": 2, "num_layers": 1, "hidden_size": 32, "tasks": []},
    "05_ngram": {"max_steps": 2, "seeds": 1, "models": ["causal"], "budgets": ["tokens"]},
    "06_lora_probe": {"steps": 1, "new_tokens": 0, "mode": "SSM"},
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in languages]


def command_lines(code):
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


@pytest.fixture
def checkout(nawah, tmp_path, monkeypatch):
    nawah("init", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NAWAH_ROOT", str(tmp_path))
    return tmp_path


@pytest.fixture
def readers_files(checkout):
    """Small profiles, and a small file for each that the manual takes its reader to have."""
    for path in Path("params/smoke").glob("*.yaml"):
        values = yaml.safe_load(path.read_text()) | SMALL.get(path.stem, {})
        for name in ("quick", "wiki"):
            own = values | {"profile": name, "run_dir": f"outputs/{name}"}
            Path("params", name, path.name).write_text(yaml.safe_dump(own))
    (arabic,), (english,) = (sample_corpora()[language] for language in ("ar", "en"))
    Path("data").mkdir()
    shutil.copy(arabic, "data/ar.jsonl")
    texts = [json.loads(line)["text"] for line in Path(english).read_bytes().splitlines()]
    Path("data/en.txt").write_text("\n".join(texts), encoding="utf-8")
    Path("gold.tsv").write_text("walked\twalk ed\nrivers\triver s\n")
    topics = {"card": "where is my card", "bill": "my bill is too high"}
    rows = [{"label": k, "text": f"{v} {n}"} for n in range(30) for k, v in topics.items()]
    for name in ("intents.csv", "routes.csv", "new.csv"):
        write_csv(Path(name), rows)
    printed = nbformat.v4.new_output("stream", text="2\n")
    cell = nbformat.v4.new_code_cell("print(1 + 1)", outputs=[printed], execution_count=1)
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "analysis.ipynb")
    chats = ({"prompt": row["text"], "answer": row["label"]} for row in rows[:4])
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    sizes = {"blocks": 1, "hidden": 128, "ffn": 128, "heads": 2, "kv_heads": 1, "head_size": 64}
    shape = Shape("qwen3", vocabulary=512, **sizes)
    write_random_model(Path("model.gguf"), shape, [("a", "b")], seed=0)


@pytest.mark.release
@pytest.mark.usefixtures("readers_files", "executions")
def test_the_manuals_commands_and_code_run_in_order(nawah, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    for page in [README, *MANUAL]:
        names = {"__name__": "__main__"}
        for language, code in blocks(page, "sh", "python"):
            if any(words in code for words in ELSEWHERE):
                continue
            if language == "sh":
                for program, *arguments in command_lines(code):
                    assert program == "nawah" and nawah(*arguments)
            elif page.stem != "tutorial":  # test_examples.py runs that with two seeds.
                exec(compile(code, str(page), "exec"), names)
    assert len(read_csv(Path("routed.csv"))) == 60
    assert Path("whole.bin").read_bytes() == Path("outputs/text/02_bins/ar.bin").read_bytes()


def test_commands_that_need_the_network_or_a_cluster_are_well_formed():
    lines = [one for page in PAGES for _, c in blocks(page, "bash") for one in command_lines(c)]
    ours = [
        m for one in lines if (m := re.search(r"(?:^nawah|-m nawah_lib) (.*)", shlex.join(one)))
    ]
    assert ours
    for arguments in (shlex.split(found[1]) for found in ours):
        assert cli._parser(arguments[0]).parse_args(arguments).run_command


def test_the_make_targets_install_and_then_run_their_command(shell):
    for target, wanted in {"run": "nawah run", "test": "pytest", "lab": "jupyter lab"}.items():
        assert f"make {target}" in README.read_text("utf-8")
        *install, command = shell(f"make -nBs {target}", ROOT).stdout.splitlines()
        assert wanted in command and "constraints.txt" in "".join(install)


@pytest.mark.release
def test_the_experiment_of_ten_lines(checkout, capsys):
    (code,) = [code for _, code in blocks(README, "python") if "sweep" in code]
    assert len([*filter(None, code.splitlines())]) <= 10
    small = 'profile_settings("04_pretrain", "smoke").replace(max_steps=2, num_layers=1)'
    exec(
        code.replace("PretrainSettings(num_layers=2)", small),
        {"profile_settings": profile_settings},
    )
    ((_, quoted),), numbers = blocks(README, "text"), re.compile(r"[+-]\d+\.\d+")
    printed = numbers.sub("N", capsys.readouterr().out)
    assert not [line for line in numbers.sub("N", quoted).splitlines() if line not in printed]


@pytest.mark.release
def test_the_bench_command(shell, checkout):
    pytest.importorskip("papermill_launcher", reason="`make setup` installs the launcher")
    (code,) = [code for _, code in blocks(README, "sh") if "papermill" in code]
    printed = shell(f"bash -ec {shlex.quote(code)}", checkout).stdout
    for words in ("20 steps", "5,993,600 parameters", "tokens/s", "peak memory", "10B tokens"):
        assert words in printed
    assert [path.name for path in checkout.glob("outputs/quick/*/[!.]*")] == ["bench.csv"]


def test_the_tables_show_the_stored_results():
    for path, text in table.pages().items():
        assert path.read_text("utf-8") == text, "run python -m benchmarks --table-only"
    shown = re.findall(r"<!-- results: (\w+)", (ROOT / "docs/benchmarks.md").read_text("utf-8"))
    assert shown == list(table.SECTIONS)
    for path in table.RESULTS.glob("*.csv"):
        assert any(f"{path.stem}_".startswith(f"{name}_") for name in table.BENCHMARKS)


def test_a_table_has_a_line_for_each_measure_and_a_column_for_each_baseline():
    keys = ("measure", "ours", "baseline", "theirs", "method")
    rows = [
        dict(zip(keys, row, strict=True)) | {"unit": "s", "machine": "a CPU"}
        for row in [
            ("Reading", "1", "A", "2", "Once."),
            ("Writing", "3", "B", "4", "Once. To a disk."),
            ("Reading", "1", "B", "5", "Once. From memory."),
            ("Reading", "1", LIMIT, "9", "Once."),
        ]
    ]
    header, _, reading, writing, _, method = table.benchmark("io", rows).splitlines()
    assert header == "| measure | Nawah | A | B |"
    assert reading == "| Reading (s) | **1.00** | 2.00 | 5.00<sup>b</sup> |"
    assert writing == "| Writing (s)<sup>a</sup> | **3.00** |  | 4.00 |"
    assert "On a CPU. Once. <sup>a</sup> To a disk. <sup>b</sup> From memory." in method


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor and target.suffix == ".html":
            assert f'id="{anchor}"' in target.read_text("utf-8")
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_code_and_notebooks_name_only_pages_that_exist():
    paths = [*ROOT.glob("nawah_lib/**/*.py"), *ROOT.glob("notebooks/**/*.ipynb")]
    named = {
        page for one in paths for page in re.findall(r"docs/[\w/-]+\.md", one.read_text("utf-8"))
    }
    assert named and not [page for page in named if not (ROOT / page).is_file()]


def test_each_name_of_the_api_reference_exists():
    for module, names in references.public_names().items():
        assert not [name for name in names if not hasattr(import_module(module), name)]


def test_the_references_or_the_changelog_have_each_name_that_was_released(shared):
    released = json.loads((shared / "released/962b4d0.json").read_text("utf-8"))["names"]
    known = {name for names in references.public_names().values() for name in names}
    known.update(re.findall(r"`(\w+)`", (ROOT / "CHANGELOG.md").read_text("utf-8")))
    assert not {name.partition(":")[2] for name in released} - known
