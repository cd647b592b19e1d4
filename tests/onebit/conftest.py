from dataclasses import replace
from functools import cache

import pytest

from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.onebit import convert_model, create_adapter, standin
from tests.onebit.oracles import save_random_model, with_random_b

# Three value heads to each of two key heads: that reordering is not its own inverse.
HYBRID = standin.Shape("qwen35", 4, 256, 256, 4, 2, 64, 400, False, 2, 6, 64)
PLAIN = standin.Shape("qwen3", 2, 256, 256, 4, 2, 32, 400, True)


@pytest.fixture(scope="session")
def merges():
    return standin.learn_merges(documents([p[0] for p in sample_corpora().values()]), 390)


@pytest.fixture(scope="session")
def shapes():
    return {"qwen35": HYBRID, "qwen3": PLAIN, "deep": replace(standin.STAND_IN, vocabulary=400)}


@pytest.fixture(scope="session")
def models(tmp_path_factory, shapes, merges):
    """Name -> a packed file. Tests must not change them."""
    folder = tmp_path_factory.mktemp("models")
    for name, shape in shapes.items():
        standin.write_random_model(folder / f"{name}.gguf", shape, merges, seed=0)
    return {name: folder / f"{name}.gguf" for name in shapes}


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, models):
    """Name -> an adapter with B not zero, on every tensor that can take a pair."""
    folder, made = tmp_path_factory.mktemp("adapters"), {}
    for name, targets in {"qwen35": "*", "qwen3": "all"}.items():
        create_adapter(models[name], folder / "fresh", targets, rank=3, alpha=5, force=True)
        made[name] = with_random_b(folder / "fresh", folder / f"{name}.gguf")
    return made


@pytest.fixture(scope="session")
def originals(tmp_path_factory, merges):
    """Return a function from an architecture to the folder of such a safetensors model."""
    return cache(lambda name: save_random_model(tmp_path_factory.mktemp(name), name, merges))


@pytest.fixture(scope="session")
def converted(tmp_path_factory, originals):
    """Return a function from an architecture and a type to that model's GGUF file."""
    folder = tmp_path_factory.mktemp("converted")
    return cache(
        lambda name, kind: convert_model(originals(name), folder / f"{name}-{kind}.gguf", kind).path
    )
