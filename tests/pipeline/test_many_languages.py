"""With 12 languages, figures stay within a page's width and their labels stay apart."""

from itertools import combinations

import pandas as pd

from nawah_lib.runs.manifest import read_manifest
from nawah_lib.stages.bins.stage import plot_corpus
from nawah_lib.stages.pretrain.results import plot_loss, plot_runs
from nawah_lib.stages.split.stage import plot_shards
from nawah_lib.stages.tokenizer.results import plot_fertility

LANGUAGES = ["ar", "en", "fr", "de", "ur", "fa", "tr", "he", "es", "sw", "hi", "zh"]


def twelve(table, column="language"):
    """Give each language the rows of Arabic."""
    return pd.concat([table[table[column] == "ar"].assign(**{column: x}) for x in LANGUAGES])


def figures(run):
    words, bins, shards, model = (read_manifest(one) for one in sorted(run.glob("0[1-4]*")))
    first = twelve(words.table("fertility")[:1])
    names = ["multilingual", "Arabic-only", "English-only", *(f"{x}-only" for x in LANGUAGES[2:])]
    held_out = twelve(model.table("eval"))
    both = words.table("fertility")[:2].assign(tokens_per_word=1.5)
    public = [both.assign(tokenizer=f"{n}/{'long-' * 8}", unknown_share=0.003) for n in range(4)]
    return {
        "controls": plot_fertility(pd.concat([both, *public])),
        "fertility": plot_fertility(pd.concat([first.assign(tokenizer=name) for name in names])),
        "corpus": plot_corpus(twelve(bins.table("bins")), twelve(bins.table("lengths"))),
        "shards": plot_shards(twelve(shards.table("shards"), "dataset")),
        "loss": plot_loss(model.table("train"), held_out),
        "runs": plot_runs(pd.concat([held_out.assign(run=name) for name in "ab"])),
    }


def test_labels_stay_apart(smoke):
    for name, figure in figures(smoke / "outputs/smoke").items():
        figure.draw_without_rendering()
        assert figure.get_figwidth() <= 15, name
        for axes in figure.axes:
            boxes = [text.get_window_extent().padded(-2) for text in axes.texts]
            assert not any(a.overlaps(b) for a, b in combinations(boxes, 2)), name
            assert axes.get_window_extent().width >= 2 * figure.dpi, name
            if legend := axes.get_legend():
                assert legend.get_window_extent().height < axes.get_window_extent().height / 2, name
