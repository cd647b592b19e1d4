import pickle

import pytest

from nawah_lib import TokenizerSettings
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to
from nawah_lib.runs.settings import Locations, StageSettings
from nawah_lib.stages.bins.settings import BinsSettings


class Toy(StageSettings):
    stage = "toy"
    operational = frozenset({"workers"})
    max_steps: int = 3
    rate: float = 0.1
    resume: bool = True
    files: Locations = []
    workers: int = 1
    decay: float | None = None
    sizes: list[int] = []
    text: str = ""


def test_values_that_papermill_passes_as_text_get_their_types():
    toy = Toy(rate="1e-4", resume="false", max_steps="7")
    assert (toy.rate, toy.resume, toy.max_steps) == (1e-4, False, 7)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_step": 1, "rate": "x"}, "'max_step'. Did you mean 'max_steps'"),
        ({"max_steps": 1.5}, "max_steps is 1.5"),
        ({"max_steps": True}, "max_steps is True"),
        ({"decay": True}, "decay is True"),
        ({"sizes": [1, True]}, "sizes is .1, True."),
        ({"user_parameters": {"folder": 1}}, "folder: the settings use that name"),
        ({"user_parameters": {"mine": print}}, "mine is <built-in function print>, which cannot"),
        ({"rate": "nan"}, "rate is 'nan'"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_a_wrong_parameter_is_named(values, message):
    with pytest.raises(InputError, match=message):
        Toy(**values)


def test_paths_resolve_against_the_root_and_are_recorded_without_it(tmp_path, monkeypatch):
    for name in ("notebooks", "params"):
        (tmp_path / name).mkdir()
    monkeypatch.delenv("NAWAH_ROOT", raising=False)
    monkeypatch.chdir(tmp_path / "notebooks")
    toy = Toy(files=["data/*.txt", "hf://a/b"])
    assert toy.files == [str(tmp_path / "data/*.txt"), "hf://a/b"]
    assert toy.recorded()["files"] == ["data/*.txt", "hf://a/b"]
    assert Toy(**toy.recorded()) == toy
    with relative_to(tmp_path / "notebooks"):
        assert Toy(files="x").files == [str(tmp_path / "notebooks/x")]


def test_only_settings_that_shape_the_result_differ():
    recorded = Toy().recorded()
    assert Toy(workers=8, force=True, profile="wiki").differences(recorded) == []
    assert Toy(max_steps=4).differences(recorded) == ["max_steps was 3 and is now 4"]
    del recorded["rate"]  # As in a record from before that parameter existed
    assert Toy().differences(recorded) == []


def test_a_notebook_refuses_an_injected_typo_but_not_its_own_variables():
    own, typo = "# Parameters\nmax_steps: int = 5", "# Parameters\nmax_step = 9"
    namespace = {"max_steps": 5, "max_step": 9, "result": object()}
    with pytest.raises(InputError, match="Did you mean 'max_steps'"):
        Toy.from_notebook({**namespace, "In": [own, typo]})
    assert Toy.from_notebook({**namespace, "In": [own, typo, "result = f()", own]}).max_steps == 5


OWN = 'run_dir: str = "run"\nmax_steps: int = 5\nweight: float = 0.5\ntied = True\nnote = "a"'


def run_cells(*cells, namespace=None):
    """Do what a kernel does, as far as settings can see it."""
    namespace = {"In": [""]} if namespace is None else namespace
    for cell in cells:
        namespace["In"].append(cell)
        exec(cell, namespace)
    return namespace


@pytest.mark.parametrize("line", ["smoothing = 0.1", "smoothing: float = 0.1"])
def test_a_comment_does_not_make_a_cell_the_parameters_cell(line):
    settings = Toy.from_notebook(run_cells(OWN, f"# Parameters of my loss\n{line}"))
    assert settings == Toy.from_notebook(run_cells(OWN))


@pytest.mark.parametrize("heading", ["# Parameters\n", "# My settings\n", ""])
def test_a_parameter_that_the_user_adds_is_a_setting(heading):
    namespace = run_cells(f"{heading}{OWN}\n_scratch = print", "other = 1", "count: int = 2")
    toy = Toy.from_notebook(namespace)
    assert toy.user_parameters == {"weight": 0.5, "tied": True, "note": "a"}
    copies = [
        pickle.loads(pickle.dumps(toy)),
        toy.replace(),
        Toy(**toy.recorded(), run_dir=toy.run_dir),
    ]
    assert all(copy == toy and copy.weight == 0.5 for copy in copies)
    assert toy.identity()["weight"] == 0.5
    assert toy.replace(weight=2).differences(toy.recorded()) == ["weight was 0.5 and is now 2"]
    assert "note was 'a' and is now gone" in Toy().differences(toy.recorded())
    with pytest.raises(InputError, match="'wieght'. Did you mean 'weight'"):
        toy.replace(wieght=2)
    with pytest.raises(InputError, match="Unknown parameter 'weight'"):
        Toy(weight=2)
    assert not hasattr(toy, "wieght")


def test_settings_without_the_users_parameters_are_recorded_as_ever():
    assert "user_parameters" not in {*Toy().recorded(), *Toy.names(), *Toy().identity()}


@pytest.mark.parametrize("line", ["max_step = 9", "Max_Steps: int = 9", "xam_stpes = 9"])
def test_a_misspelt_parameter_in_the_cell_is_refused(line):
    with pytest.raises(InputError, match="'max_steps'"):
        Toy.from_notebook(run_cells(f"{OWN}\n{line}"))


def test_less_likeness_is_refused_where_the_slip_took_the_parameters_place():
    TokenizerSettings.refuse_misspelt(["vocabulary_size"], ["vocab_size"])
    with pytest.raises(InputError, match="'vocab_size'"):
        TokenizerSettings.refuse_misspelt(["vocabulary_size"], ["corpora"])


def test_a_cell_that_replaces_a_parameter_with_a_changed_default_is_recorded(monkeypatch):
    monkeypatch.setattr("nawah_lib.runs.settings._last_read", None)
    changed = BinsSettings.from_notebook({}).replace(sampling="start", deduplicate=False, workers=2)
    assert changed.replaced_parameters() == {"sampling": "auto", "deduplicate": None}


def test_a_credential_in_the_parameters_cell_is_usable_and_not_recorded():
    toy = Toy.from_notebook(run_cells(f"{OWN}\nOPENAI_API_KEY = 'sk-1'"))
    assert toy.OPENAI_API_KEY == toy.parameters()["OPENAI_API_KEY"] == "sk-1"
    other = Toy(user_parameters={"token": "hf_aB3dE5fG7hJ9kL1m", "label_key": "sentiment"})
    assert other.recorded()["user_parameters"] == {"label_key": "sentiment"}
    assert "sk-1" not in str([toy.recorded(), toy.identity()])
    given = {"tracker": {"api_key": "a", "project": "b"}, "db_pass": "c", "my_key": "sk-plain"}
    nested = Toy(user_parameters=given)
    assert nested.recorded()["user_parameters"] == {"tracker": {"project": "b"}}
    assert nested.parameters().items() >= given.items()
    assert nested.differences(nested.recorded() | {"user_parameters": given}) == []


def test_text_from_papermill_is_parsed_for_the_settings_and_for_the_notebook():
    injected = """# Parameters
weight = "1e-4"
tied = "false"
note = 7
sizes = "[1, 2]"
files = "[]"
decay = "null"
text = "[1]"
"""
    namespace = run_cells(OWN, injected)
    toy = Toy.from_notebook(namespace)
    expected = {"weight": 1e-4, "tied": False, "note": "7", "sizes": [1, 2], "files": []}
    for name, value in {**expected, "decay": None, "text": "[1]"}.items():
        assert getattr(toy, name) == namespace[name] == value
    assert Toy.from_notebook(namespace) == toy


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("wieght = 1", "Did you mean 'weight'"),
        ("tied = 'maybe'", "tied is 'maybe', but it must be like True"),
        (f"sizes = '{'[' * 3000}{']' * 3000}'", "nested more than 32 deep"),
    ],
    ids=["name", "type", "depth"],
)
def test_a_mistake_from_papermill_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        Toy.from_notebook(run_cells(OWN, f"# Parameters\n{line}"))


def test_settings_are_stale_only_once_the_parameters_cell_has_other_values():
    namespace = run_cells(OWN)
    toy = Toy.from_notebook(namespace)
    run_cells(OWN, namespace=namespace)
    toy.require_current()
    run_cells(OWN.replace("5", "6", 1), namespace=namespace)
    with pytest.raises(InputError, match="max_steps was 5 and is now 6. Run the cell"):
        toy.require_current()
    toy.replace(max_steps=7).require_current()
    toy = Toy.from_notebook(namespace)
    run_cells("for max_steps in range(3): pass", namespace=namespace)
    toy.require_current()
