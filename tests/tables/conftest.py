import json
from itertools import islice

import pytest
from matplotlib.figure import Figure

from nawah_lib.corpus.sample import sample_corpora, sample_gold
from nawah_lib.stages.tables import results
from nawah_lib.stages.tables.settings import TablesSettings
from nawah_lib.stages.tables.stage import build_tables
from nawah_lib.tokenizer.bpe import PreTokenCounter
from nawah_lib.tokenizer.dictionary import Words, write_dictionary
from nawah_lib.tokenizer.lexicon import plain_words, read_lexicon, write_lexicon


@pytest.fixture(scope="session")
def small_grid(tmp_path_factory):
    """Settings for a small grid. Its lexicon splits off two letters, and has ten gold words."""
    folder = tmp_path_factory.mktemp("tables")
    counter = PreTokenCounter()
    for (path,) in sample_corpora().values():
        with open(path, encoding="utf-8") as file:  # noqa: PTH123
            counter.add(json.loads(line)["text"] for line in islice(file, 10))
    write_dictionary(folder / "dict.txt", counter.counts())
    gold = read_lexicon(sample_gold().values())
    words = [w for w in plain_words(Words.pack(counter.counts())) if w.isalpha() and len(w) > 3]
    lexicon = {word: (word[:-2], word[-2:]) for word in words if word not in gold}
    lexicon |= dict(islice(read_lexicon([sample_gold()["en"]]).items(), 10))
    write_lexicon(folder / "lexicon.tsv", lexicon)
    return TablesSettings(
        run_dir=folder / "run",
        dict=folder / "dict.txt",
        segmentation=folder / "lexicon.tsv",
        gold=sample_gold(),
        vocab_sizes=[400, 900],
        alphas=[0, 0.5, 1],
        workers=2,
    )


@pytest.fixture(scope="session")
def built_grid(small_grid):
    return build_tables(small_grid)


@pytest.fixture
def settings(small_grid, built_grid, tmp_path, monkeypatch):
    """The same settings in a new run, which draws no figures: they take most of the time."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    for name in ("plot_alignment", "plot_languages"):
        monkeypatch.setattr(results, name, lambda _: Figure())
    return small_grid.replace(run_dir=tmp_path / "run")
