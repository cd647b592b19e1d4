import pytest

from nawah_lib.tokenizer import (
    PreTokenCounter,
    assemble,
    plain_merges,
    save_tokenizer,
    standard_normalizer,
)


@pytest.fixture(scope="session")
def standard(tmp_path_factory):
    """The folder of a small tokenizer with the standard normal form."""
    counter = PreTokenCounter(normalizer := standard_normalizer())
    counter.add(["the sea, (the ship's crew) bathe", "كتب الطالب الدرس في البيت"] * 2)
    folder = tmp_path_factory.mktemp("standard")
    save_tokenizer(assemble(plain_merges(counter.counts(), 330), normalizer), folder)
    return folder
