import pytest

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to
from nawah_lib.runs.settings import Locations, StageSettings


class Toy(StageSettings):
    stage = "toy"
    operational = frozenset({"workers"})
    max_steps: int = 3
    rate: float = 0.1
    resume: bool = True
    files: Locations = []
    workers: int = 1


def test_values_that_papermill_passes_as_text_get_their_types():
    toy = Toy(rate="1e-4", resume="false", max_steps="7")
    assert (toy.rate, toy.resume, toy.max_steps) == (1e-4, False, 7)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_step": 1, "rate": "x"}, "'max_step'. Did you mean 'max_steps'"),
        ({"max_steps": 1.5}, "max_steps is 1.5"),
        ({"max_steps": True}, "max_steps is True"),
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
