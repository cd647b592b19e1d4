"""`init_from`: starting from a model of ours, or from someone else's."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
from transformers import AutoModel, AutoTokenizer, BertConfig, BertForPreTraining, pipeline
from transformers.pipelines import PipelineException

from nawah_lib import InputError, Method, load_data, run_pretraining
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.evaluate.lineage import find_bins
from nawah_lib.pretrain.lesson import TextTargets, embed_texts
from nawah_lib.pretrain.model import build_model
from nawah_lib.pretrain.texts import short_texts
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.training.devices import seeded


def starting_from(tiny, start, name, **changes):
    folder = f"{tiny.run_dir}-{name}"
    return tiny.replace(run_dir=folder, init_from=start, hidden_size=128, num_layers=8, **changes)


def test_no_initialiser_touches_trained_weights_and_the_card_tells_every_run(tiny, foreign_model):
    first = run_pretraining(tiny.replace(recipe="embed"))
    trained = load_file(first.folder / "model/model.safetensors")
    for recipe in ("fast", "reference", "embed"):
        settings = starting_from(tiny, first.folder / "model", "second", recipe=recipe)
        loaded = make_job(settings, load_data(settings), 9).network.state_dict()
        assert all(torch.equal(loaded[name], trained[name]) for name in trained)

    second = run_pretraining(settings)
    assert second.table("eval").loss[:2].tolist() == first.table("eval").loss[-2:].tolist()
    assert second.table("eval").similarity[:2].min() > 0.9999  # Its targets are its own vectors.
    assert len(second.runs())
    third = run_pretraining(
        starting_from(tiny, second.folder / "model", "third", teacher=foreign_model)
    )
    card = (third.folder / "model/README.md").read_text()
    first_run, second_run, third_run = third.metrics["lineage"]
    assert "from scratch" in first_run and "that model" in second_run and "teacher" in third_run
    assert card.index(first_run) < card.index(second_run) < card.index(third_run)


def test_a_foreign_model_reads_the_text_with_its_own_tokenizer(tiny, foreign_model, monkeypatch):
    monkeypatch.setattr("nawah_lib.pretrain.start._BLOCK", 1000)
    settings = starting_from(tiny, foreign_model, "domain")
    tokenizer, tokens = (
        AutoTokenizer.from_pretrained(foreign_model),
        load_data(settings).stream.sources,
    )
    for language, paths in sample_corpora().items():
        wanted = tokenizer(list(documents(paths, ReadOptions())))["input_ids"]
        assert np.array_equal(tokens[language].read(0, len(tokens[language])), np.hstack(wanted))

    result = run_pretraining(settings)
    losses = result.table("eval").groupby("step").loss.mean()
    assert losses.iloc[-1] < losses.iloc[0] and result.metrics["learning_rate"] < 1e-3
    filler = pipeline("fill-mask", str(result.folder / "model"))
    assert type(filler.model).__name__ == "DistilBertForMaskedLM" and filler("The [MASK] flows.")
    assert filler.tokenizer("Sun", "light") == tokenizer("Sun", "light")
    assert find_bins(result.folder / "model") == []  # Their ids would mean other tokens.


def test_the_default_recipe_keeps_a_starts_text_vectors(tiny):
    first = run_pretraining(tiny.replace(recipe="embed", max_steps=3, eval_steps=3))
    texts, cosines = short_texts(load_data(tiny), 60), []
    for options in ({}, {"text_weight": 0}):
        changes = {"recipe_options": options, "max_steps": 20, "eval_steps": 20, "save_steps": 20}
        settings = starting_from(tiny, first.folder / "model", len(options), **changes)
        cosines.append((run_pretraining(settings).embed(texts) * first.embed(texts)).sum(1).mean())
    assert cosines[0] > 0.95 and 1 - cosines[0] < (1 - cosines[1]) / 2


def test_a_starts_pooler_and_projection_are_kept_and_other_parts_are_named(
    tiny, foreign_model, tmp_path, capsys
):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    with seeded(0):
        model = BertForPreTraining(BertConfig(vocab_size=700, intermediate_size=32, **shape))
        model.save_pretrained(plain := tmp_path / "plain")
        AutoTokenizer.from_pretrained(foreign_model).save_pretrained(plain)
        encoder = SentenceTransformer(str(plain), device="cpu").append(Dense(32, 8))
    encoder.save(str(tmp_path / "encoder"), create_model_card=False)
    for start in (plain, tmp_path / "encoder"):
        result = run_pretraining(starting_from(tiny, start, start.name, max_steps=2))
        pooler = AutoModel.from_pretrained(result.folder / "model").pooler
        assert torch.equal(pooler.dense.weight, model.bert.pooler.dense.weight)
        assert ("seq_relationship" in result.metrics["lineage"][-1]) == (start == plain)
        assert ("texts" in result.metrics) == (start != plain)
    assert "left out: cls.seq_relationship" in capsys.readouterr().err
    again = SentenceTransformer(str(result.folder / "model"), device="cpu")
    before, after = (one.encode("A river.", normalize_embeddings=True) for one in (encoder, again))
    assert after.shape == (8,) and before @ after > 0.95
    taught = starting_from(tiny, start, "taught", max_steps=1, teacher=foreign_model)
    assert "2_Dense" in run_pretraining(taught).metrics["lineage"][-1]


@pytest.mark.parametrize("foreign", [False, True])
def test_a_model_of_vectors_alone_fills_no_mask_until_a_head_is_trained(
    tiny, foreign_model, foreign
):
    settings = starting_from(tiny, foreign_model, "taught") if foreign else tiny
    alone = {"recipe": "embed", "recipe_options": {"masked_weight": 0}, "max_steps": 1}
    taught = run_pretraining(settings.replace(**alone)).folder / "model"
    with pytest.raises(PipelineException, match="mask_token"):
        pipeline("fill-mask", str(taught))
    again = run_pretraining(starting_from(tiny, taught, "again", max_steps=1))
    filler = pipeline("fill-mask", str(again.folder / "model"))
    assert filler(f"The {filler.tokenizer.mask_token} flows.")


def test_targets_are_aligned_to_the_starts_own_axes(tiny, foreign_model, tmp_path):
    SentenceTransformer(foreign_model).save(start := str(tmp_path / "encoder"))
    settings = starting_from(tiny, start, "turned", recipe="embed")
    job = make_job(settings, data := load_data(settings), 9)
    texts = short_texts(data, 300)
    own = embed_texts(job.network, data, texts)
    own -= own.mean(0)
    rotation = torch.linalg.qr(torch.randn(48, 48, generator=torch.Generator().manual_seed(0)))[0]
    job.add_texts(TextTargets((), texts, own @ rotation))
    assert torch.allclose(job.texts.targets, own, atol=1e-3)


def test_a_start_that_could_not_count_is_refused(tiny, foreign_model, tmp_path):
    settings = starting_from(tiny, foreign_model, "refused")
    with pytest.raises(InputError, match="hidden_size is set, but .* has 48"):
        run_pretraining(settings.replace(hidden_size=64))
    with pytest.raises(InputError, match="builds a new model"):
        run_pretraining(settings, Method(model=lambda _, v: build_model(v, 32, 1, 32, 0.0)))
    with pytest.raises(InputError, match="Choose another run_dir"):
        tiny.replace(init_from=tiny.folder / "model")
    with pytest.raises(InputError, match="room for 512 .* Lower seq_len"):
        run_pretraining(settings.replace(seq_len=600))

    cut = shutil.copytree(foreign_model, tmp_path / "cut")
    kept = {n: t for n, t in load_file(cut / "model.safetensors").items() if "ffn" not in n}
    save_file(kept, cut / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="weights are missing"):
        run_pretraining(settings.replace(init_from=cut))
