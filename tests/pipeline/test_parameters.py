"""How values get from a notebook's cell, a profile's YAML and the command line into a plan."""

import argparse
import shlex
import time
from pathlib import Path
from typing import Literal

import pytest
from pydantic import Field

from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import init_project, profile_settings, recorded_settings
from nawah_lib.pipeline.request import plan_request
from nawah_lib.pipeline.runner import Request, run_in_process
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.settings import Locations, Settings
from tests.pipeline.conftest import edit_parameters

PROBE = "06_lora_probe"
BOMB = ", ".join(
    ["a: &a [x, x]"]
    + [f"{b}: &{b} [{f'*{a}, ' * 9}]" for a, b in zip("abcdefghi", "bcdefghij", strict=True)]
)
CHAIN = ", ".join(["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(1100))])


@pytest.fixture
def real(tmp_path, monkeypatch):
    """A project of the real notebooks, and a function that plans a command line in it."""
    init_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NAWAH_ROOT", raising=False)
    for stage in ("pretrain.settings.Pretrain", "ngram.settings.NGram"):  # Theirs import torch.
        monkeypatch.setattr(f"nawah_lib.stages.{stage}Settings.check", lambda self: None)

    def plan(notebooks, options):
        parser = argparse.ArgumentParser()
        add_request_arguments(parser)
        request = read_request(parser.parse_args(shlex.split(options)), notebooks.split())
        steps = plan_request(request)
        return {step.stage[:2]: step.settings for step in steps}

    return plan


def write_params(text, name=f"{PROBE}.yaml"):
    Path("params/quick", name).write_text(text)


def test_a_users_parameter_is_set_like_any_other_and_counts(project, executions, nawah, built):
    edit_parameters(PROBE, add="weight: float = 0.5  # Mine\ntag = 'a'\ntied = True")
    folder = Path("outputs/quick", PROBE)
    write_params("weight: 1e-4\ntag: 1.10")
    nawah("run", "06", "-p", "tied", "false")
    settings = recorded_settings(read_manifest(folder))
    assert (settings.weight, settings.tag, settings.tied) == (1e-4, "1.10", False)
    nawah("run", "06", "-p", "tied", "false")
    assert built() == ["06"]
    assert "tag was '1.10' and is now 'no'" in nawah("run", "06", "-p", "tag", "no")
    assert "Did you mean 'weight'?" in nawah("run", "06", "-p", "wieght", 1, status=1)
    assert f"belongs to {PROBE}" in nawah("run", "01", "-p", "weight", 1, status=1)


def test_a_users_parameter_is_not_taken_in_silence_where_no_notebook_runs(project):
    edit_parameters(PROBE, add="weight = 0.5")
    with pytest.raises(InputError, match="weight is your own"):
        run_in_process(Request(["06"], parameters={"weight": 2}))


@pytest.mark.parametrize(
    ("cell", "params", "message"),
    [
        ("seed = -1", "text: a", f"{PROBE}.ipynb: Parameter seed is -1"),
        ("seed = 1", "seed: -1", f"{PROBE}.yaml: Parameter seed is -1"),
        ("weight = 1", "wieght: 2", f"{PROBE}.yaml: Unknown parameter 'wieght'. Did you mean"),
        ("labell = 'a'", "", f"{PROBE}.ipynb: Unknown parameter 'labell'. Did you mean 'label'"),
        ("folder = 1", "text: a", f"{PROBE}.ipynb: Parameter folder"),
        ("", "text: a\nseed: 010", f"{PROBE}.yaml, line 2: 010 is ambiguous"),
        ("", "seed: 1:30", f"{PROBE}.yaml, line 1: 1:30 is ambiguous"),
        ("", "seed:\xa01\ntext: a", "no-break spaces"),
        ("", "seed: yes", f"{PROBE}.yaml: Parameter seed is True"),
        ("", "seed: 1\n---\nseed: 2", f"{PROBE}.yaml, line 2: but found another document"),
    ],
)
def test_an_error_names_the_file_at_fault(project, nawah, cell, params, message):
    edit_parameters(PROBE, add=cell)
    write_params(params)
    assert message in nawah("run", "06", status=1)


@pytest.mark.parametrize(
    "sum_", ["2**12", "4 * 1024", "1 << 12", "-(3 - 8195) // 2", "2 ** (3 * 4)", "8192 / 2"]
)
def test_a_parameter_may_be_arithmetic(project, sum_):
    edit_parameters("01_tokenizer", add=f"import math\nvocab_size = {sum_}\nsizes = [{sum_}]")
    settings = profile_settings("01_tokenizer", "quick")
    assert settings.vocab_size == settings.sizes[0] == 4096


@pytest.mark.parametrize(
    "line",
    ["seed = int('4')", "seed = workers", "seed *= 2", "seed = 9**9**9", "seed = 1 / 0", "%ls"],
)
def test_other_code_in_a_parameters_cell_is_named_with_its_line(project, nawah, line):
    number = edit_parameters("01_tokenizer", add=line)
    printed = nawah("run", "04", status=1)
    assert f"01_tokenizer.ipynb, parameters cell: line {number}: " in printed
    assert "move other code to a later cell" in printed and "ast." not in printed


@pytest.mark.parametrize("text", ["no", "010", "1_000", "1.10", "1e-4", "1:30", "2026-01-01"])
def test_text_in_a_profile_stays_as_typed(project, text):
    write_params(f"text: {text}\nseed: 1_000")
    settings = profile_settings(PROBE, "quick")
    assert (settings.text, settings.seed) == (text, 1000)


def test_a_profile_may_use_aliases_and_name_norwegian(project):
    write_params("corpora: {no: &file a.txt, en: *file}", "01_tokenizer.yml")
    files = [str(project / "a.txt")]
    assert profile_settings("01_tokenizer", "quick").corpora == {"no": files, "en": files}


@pytest.mark.parametrize(
    "name", [f"{PROBE}.yaml.txt", f"{PROBE}.json", PROBE, "6_lora_probe.yaml", "06-lora-probe.yml"]
)
def test_a_misnamed_profile_file_is_not_passed_over(project, name):
    write_params("seed: 1", name)
    with pytest.raises(InputError, match=f"{name}: would not be read. Name it {PROBE}.yaml"):
        profile_settings(PROBE, "quick")
    write_params("seed: 2")
    assert profile_settings(PROBE, "quick").seed == 2
    write_params("seed: 3", f"{PROBE}.yml")
    with pytest.raises(InputError, match="Delete one of them"):
        profile_settings(PROBE, "quick")


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("[" * 1100 + "]" * 1100, "more than 32 deep"),
        ("{a: " * 1100 + "}" * 1100, "more than 32 deep"),
        ("&a [*a]", "more than 32 deep"),
        (f"{{{CHAIN}}}", "more than 32 deep"),
        (f"{{{BOMB}}}", "longer than 1,000,000 characters"),
        ("[" + "x," * 500_000 + "]", "1,000,000"),
    ],
    ids=["lists", "maps", "cycle", "chain", "bomb", "long"],
)
def test_a_value_past_the_limits_is_refused_quickly(project, nawah, value, limit):
    started = time.process_time()
    printed = nawah("run", "01", "-p", "corpora", value, status=1)
    write_params(f"corpora: {value}", "01_tokenizer.yaml")
    for message in (printed, nawah("run", "01", status=1)):
        assert limit in message and len(message) < 400
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("notebooks", "options", "message"),
    [
        ("", "-p alpha 0.5", "01.alpha or 06.alpha"),
        ("04 06", "-p learning_rate 1e-3", "04.learning_rate or 06.learning_rate"),
        ("06", "-p 01.alpha 0.5", "belongs to 01_tokenizer, and not to 06_lora_probe"),
        ("01", "-p 01.alpah 0.5", "Did you mean 'alpha'"),
        ("01", "-p 09.alpha 0.5", "Unknown parameter '09.alpha'"),
        ("01 02", "-p 01.run_dir a", "a run has one run_dir"),
        ("01", "-p profile qiuck", "Did you mean 'quick'"),
        ("01 04", "-p vocab_size 70000 -p ngram_memory true", "04_pretrain: .* at most 65,536"),
        ("01 04 05", "-p vocab_size 70000", "05_ngram: .* at most 65,536 token ids"),
    ],
)
def test_the_plan_refuses_a_mistake(real, notebooks, options, message):
    with pytest.raises(InputError, match=message):
        real(notebooks, options)


def test_a_large_vocabulary_is_planned_where_nothing_minds_it(real):
    assert real("01 04", "-p vocab_size 70000")["01"].vocab_size == 70_000
    assert real("01 05", "-p vocab_size 65536")["01"].vocab_size == 65_536


class Options(Settings):
    max_steps: int = Field(3, description="Steps, 100% of them")
    rate: float | None = None
    shuffle: bool = True
    text: str = ""
    head: Literal["mean", "stock"] = "mean"
    sizes: list[int] = [1, 2]
    tasks: Locations | None = None
    words: dict[str, int] = Field({}, alias="counts")


def test_flags_follow_from_the_fields():
    parser = argparse.ArgumentParser()
    add_flags(parser, Options)
    assert "Steps, 100% of them (default: 3)" in " ".join(parser.format_help().split())
    assert read_flags(parser.parse_args([]), Options) == {}
    words = "--max-steps 0 --rate 1e-4 --no-shuffle --text [no] --head stock --sizes 4 5 --sizes 6"
    args = parser.parse_args([*words.split(), "--tasks", "[]", "--counts", "{a: 1}"])
    assert Options(**read_flags(args, Options)).model_dump() == {
        **{"max_steps": 0, "rate": 1e-4, "shuffle": False, "text": "[no]", "head": "stock"},
        **{"sizes": [4, 5, 6], "tasks": [], "words": {"a": 1}},
    }


def test_a_name_with_two_meanings_reaches_the_notebook_that_is_named(real):
    planned = real("01 06", "-p 01.alpha 0.5 -p seed 1")
    assert (planned["01"].alpha, planned["06"].alpha) == (0.5, None)
    assert planned["01"].seed == planned["06"].seed == 1
    planned = real("01 06", "-p 06_lora_probe.alpha 16 -p alpha 0.5")
    assert (planned["01"].alpha, planned["06"].alpha) == (0.5, 16)
    assert real("06", "-p alpha 4")["06"].alpha == 4
