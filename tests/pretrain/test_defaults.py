"""Which stream and which task a run gets when it names none."""

import numpy as np
import pytest
from transformers import BertForMaskedLM

from nawah_lib import (
    InputError,
    Method,
    PretrainSettings,
    TokenizerSettings,
    bert,
    build_tokenizer,
    load_data,
    run_pretraining,
)
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.pipeline import profile_settings
from nawah_lib.pretrain import ChunkStream
from nawah_lib.stages.pretrain.results import conclusion


def test_the_full_profile_has_the_references_stream(tiny):
    settings = tiny.replace(sampling=profile_settings("04_pretrain", "full").sampling)
    sources = {name: open_tokens(one) for name, one in tiny.bins.items()}
    reference = ChunkStream(sources, tiny.seq_len, holdout=tiny.holdout_chunks)
    assert np.array_equal(load_data(settings).stream.training, reference.training)
    assert not np.array_equal(load_data(tiny).stream.held_out, reference.held_out)


def test_models_that_share_a_config_do_not_share_a_lineage(tiny):
    config = bert(tiny, load_data(tiny).vocabulary).config
    run_pretraining(tiny.replace(max_steps=1), Method(model=lambda *_: BertForMaskedLM(config)))
    assert not [name for name in config.to_dict() if name.startswith("nawah")]


def test_a_run_keeps_the_stream_that_it_began_with(tiny, interrupt):
    interrupt(tiny.replace(sampling="start"))
    with pytest.raises(InputError, match="sampling"):
        run_pretraining(tiny.replace(sampling="spread"))
    assert run_pretraining(tiny).resolved["sampling"] == tiny.chosen_sampling == "start"
    assert run_pretraining(tiny.replace(force=True, max_steps=1)).resolved["sampling"] == "spread"


def test_a_model_of_ones_own_text_has_no_toy_task_and_says_what_it_read(tiny, tmp_path, capsys):
    result = run_pretraining(tiny.replace(tasks=None))
    card = (result.folder / "model/README.md").read_text("utf-8")
    assert "downstream.csv" not in result.outputs and "journey" not in card.lower()
    assert 0 < result.metrics["text_used"]["ar"]["share"] < 0.2
    usage = result.metrics["usage"]
    assert all(usage in text for text in (card, conclusion(result), capsys.readouterr().out))

    own = PretrainSettings(run_dir=tmp_path / "own")
    assert own.task_files
    (text := tmp_path / "mine.txt").write_text(
        "".join(f"Some {n} words of my own.\n" for n in range(50))
    )
    corpus = {"corpora": {"en": text}, "tokenizer": tiny.tokenizer_dir}
    build_tokenizer(TokenizerSettings(run_dir=own.run_dir, **corpus))
    assert not own.task_files
