"""`private_ray` against a stand-in for Ray, so that nothing here can start a cluster."""

import os
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from nawah_lib.bins.executors import RAY_SERIES, open_executor
from nawah_lib.runs.errors import InputError


class Started(Exception):
    pass


@pytest.fixture
def ray(monkeypatch):
    class Node:
        def start_api_server(self, **options):
            return "a server"

    constants, node = SimpleNamespace(ENABLE_RAY_CLUSTER=True), SimpleNamespace(Node=Node)

    def init(*_, **__):
        variables = {name: text for name, text in os.environ.items() if name.startswith("RAY_")}
        raise Started(constants.ENABLE_RAY_CLUSTER, Node().start_api_server(a=1), variables)

    ray = SimpleNamespace(__version__=f"{RAY_SERIES}.3", init=init, constants=constants, node=node)
    ray.is_initialized = ray.shutdown = lambda: False
    modules = {"ray": ray, "ray._private": SimpleNamespace(__path__=[])}
    modules |= {"ray._private.ray_constants": constants, "ray._private.node": node}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    return ray


def test_ray_starts_with_the_guard_up_and_all_is_put_back(ray, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = dict(os.environ)
    with pytest.raises(Started) as started, open_executor(None, 1, ""):
        pass
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    assert started.value.args == (False, None, variables)
    assert dict(os.environ) == before and ray.constants.ENABLE_RAY_CLUSTER
    assert ray.node.Node().start_api_server() == "a server"


@pytest.mark.parametrize(
    "move",
    [
        lambda ray: delattr(ray.constants, "ENABLE_RAY_CLUSTER"),
        lambda ray: delattr(ray.node.Node, "start_api_server"),
        lambda ray: delattr(ray.node, "Node"),
        lambda ray: sys.modules.update({"ray._private.node": None}),
        lambda ray: setattr(ray, "__version__", f"{RAY_SERIES}0.0"),
    ],
)
def test_ray_is_not_started_if_its_private_names_may_have_moved(ray, move):
    move(ray)
    with (
        pytest.raises(InputError, match="was not started.*Install ray"),
        open_executor(None, 1, ""),
    ):
        pass


def test_only_the_checked_series_of_ray_can_be_installed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    allowed = Requirement(project["project"]["optional-dependencies"]["ray"][0]).specifier
    major, minor = map(int, RAY_SERIES.split("."))
    assert [f"{major}.{minor + step}.0" in allowed for step in (-1, 0, 1)] == [False, True, False]
