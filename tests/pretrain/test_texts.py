"""`recipe: embed`, `pairs` and `teacher`: the texts, their loss and the model."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from nawah_lib import InputError, Method, contrastive_loss, load_data, run_pretraining, sweep
from nawah_lib.evaluate.lineage import find_bins, leaks_in_bins
from nawah_lib.pretrain import PretrainJob, lesson
from nawah_lib.pretrain.lesson import (
    TextTargets,
    embed_texts,
    random_targets,
    seconds_for_targets,
    table_from_crops,
)
from nawah_lib.pretrain.recipes import EMBED
from nawah_lib.pretrain.table import SpellingAdam, _spellings, embed
from nawah_lib.pretrain.teacher import Teacher, project
from nawah_lib.pretrain.texts import retype, short_texts
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.pairs import read_pairs
from nawah_lib.stages.pretrain.results import conclusion
from nawah_lib.training.devices import has_bf16
from nawah_lib.training.loop import train

CPU = torch.device("cpu")


PAIRS = [
    *[("water", "ماء"), ("river", "نهر"), ("the sun", "الشمس"), ("a city", "مدينة")],
    *[("the team won the match", "فاز الفريق بالمباراة"), ("light", "ضوء"), ("bread", "خبز")],
    ("the train leaves at nine", "يغادر القطار في التاسعة"),
]


def write_pairs(path, pairs=PAIRS):
    path.write_text("ar\ten\n" + "".join(f"{ar}\t{en}\n" for en, ar in pairs), encoding="utf-8")
    return path


def weights(result):
    return load_file(result.folder / "model/model.safetensors")


def test_short_texts_come_from_training_chunks_alone_and_seeds_share_them(tiny):
    data = load_data(tiny)
    texts, chunks = short_texts(data, 1500), data.stream.read(data.stream.training)
    trained = " ".join("\n".join(data.tokenizer.decode_batch(chunks.tolist())).split())
    assert 1200 < len(texts) == len(set(texts)) <= 1500
    assert all(text in trained for text in texts)
    other = short_texts(load_data(tiny.replace(seed=5)), 1500)
    assert len(set(texts) & set(other)) > 0.8 * len(texts)  # Each holds out up to a tenth.


def test_augmentation_keeps_the_letters():
    rng = np.random.default_rng(0)
    forms = {retype("the Nile", rng) for _ in range(300)}
    assert {"the Nile", " The Nile.", "the nile"} <= forms
    assert {form.strip(" .").lower() for form in forms} == {"the nile"}
    assert {retype("أَكَلَ", rng).strip(" .") for _ in range(99)} == {"أَكَلَ", "اكل"}


def test_spelling_moves_words_as_adam_moves_a_sum_of_n_gram_rows(tiny):
    data, generator = load_data(tiny), torch.Generator().manual_seed(0)
    spellings = torch.tensor(_spellings(data).toarray())
    target = torch.randn(data.vocabulary.size, 4, generator=generator)
    words = torch.zeros_like(target, requires_grad=True)
    rows = torch.zeros(spellings.shape[1], 4, requires_grad=True)
    ours, plain = SpellingAdam(words, data, 0.1), torch.optim.Adam([rows], 0.1)
    for _ in range(3):
        for optimizer, leaf, table in ((ours, words, words), (plain, rows, spellings @ rows)):
            (leaf.grad,) = torch.autograd.grad((table - target).square().sum(), leaf)
            optimizer.step()
    assert words.abs().max() > 0.1 and torch.allclose(words, spellings @ rows, atol=1e-4)


def test_a_batch_keeps_each_text_with_its_target_and_each_side_with_its_partner(tiny):
    job = make_job(tiny.replace(recipe="embed"), data := load_data(tiny), 9)
    texts = [f"{n} " * n for n in range(1, 12)]  # Retyping leaves digits as they are.
    pairs = [(f"{n}" * 3, f"{n}" * 3 + " 0" * n) for n in range(1, 9)]
    targets = embed_texts(job.network, data, [*texts, *(first for first, _ in pairs)])
    job.add_texts(TextTargets(pairs, texts, targets), keeps=True)
    batch = job.texts.batch(0, seed=0)
    vectors = job.texts.vectors(batch)[batch["order"]].detach()
    assert len(batch["shapes"]) > 1 and batch["pairs"] == len(pairs)
    assert torch.allclose(vectors[:-8], batch["targets"][:-8], atol=1e-5)
    seconds = embed_texts(job.network, data, [second for _, second in pairs])
    assert torch.allclose(vectors[-8:], seconds, atol=1e-5)


def test_translations_join_the_languages_in_a_model_that_stock_classes_load(tiny, tmp_path):
    settings = tiny.replace(pairs=write_pairs(tmp_path / "pairs.tsv"), max_steps=20, eval_steps=20)
    result = run_pretraining(settings.replace(save_steps=20))
    english, arabic = (result.embed(side) for side in zip(*PAIRS, strict=True))
    assert (english @ arabic.T).argmax(1).tolist() == [*range(len(PAIRS))]
    stock = SentenceTransformer(str(result.folder / "model"), device="cpu")
    assert np.allclose(stock.encode([en for en, _ in PAIRS]), english, atol=1e-5)
    assert pipeline("fill-mask", str(result.folder / "model"))("The <mask> flows.")
    assert not any("head" in name for name in weights(result)) and result.metrics["stock"]
    assert "8 translations" in conclusion(result)
    write_pairs(tmp_path / "pairs.tsv", PAIRS[1:])
    with pytest.raises(InputError, match="pairs"):
        run_pretraining(settings)


def test_a_pair_with_test_text_is_left_out_and_a_later_task_finds_the_others(tiny, tmp_path):
    test = write_pairs(tmp_path / "test.tsv", [PAIRS[4], ("the moon is full", "القمر بدر")])
    settings = tiny.replace(pairs=write_pairs(tmp_path / "pairs.tsv"), max_steps=1)
    assert read_pairs(settings) == PAIRS
    told = settings.replace(task_options={"retrieval": [str(test)]})
    assert read_pairs(told) == [*PAIRS[:4], *PAIRS[5:]]
    with pytest.raises(InputError, match="test.tsv: every pair"):
        read_pairs(told.replace(pairs=test))
    result = run_pretraining(settings)
    bins, texts = find_bins(result.folder / "model"), [PAIRS[4][1], "the moon is full"]
    assert leaks_in_bins(texts, result.tokenizer(), bins, 10**6).leaked.tolist() == [True, False]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_gpu_gives_the_text_loss_of_a_cpu(tiny):
    def losses(device):
        settings = tiny.replace(recipe="embed", device=device, precision="fp32")
        job = make_job(settings, data := load_data(settings), 9)
        job.add_texts(random_targets(data, 32, pairs=PAIRS))
        return [row[1] for row in train(job, label=None).steps]

    assert losses("cuda") == pytest.approx(losses("cpu"), rel=2e-2)


def test_the_table_finds_planted_topics_with_no_labels(tiny, tmp_path):
    rng, topics = np.random.default_rng(0), np.arange(300, 600).reshape(6, 50)
    # Documents so short that neighbours in the file, of other topics, lie within a crop's reach
    np.hstack([[1, *rng.choice(topics[n % 6], 18), 2] for n in range(1500)]).astype("<u2").tofile(
        path := tmp_path / "planted.bin"
    )
    data = load_data(tiny.replace(bins={"xx": path}))
    table = table_from_crops(data, 16, 30, EMBED, contrastive_loss, seed=0)
    first, second = (embed(table, half.tolist()) for half in np.hsplit(topics, 2))  # No token twice
    cosines = first @ second.T
    assert cosines.diagonal().min() > 0.8 and (cosines - 2 * torch.eye(6)).max() < 0.7


def test_the_projection_keeps_the_angles_of_vectors_that_fit():
    rng = np.random.default_rng(0)
    inner = np.linalg.qr(rng.standard_normal((4000, 8)))[0] * 60  # Even, so whitening is no change
    vectors = inner @ np.linalg.qr(rng.standard_normal((20, 8)))[0].T
    unit = torch.nn.functional.normalize(torch.tensor(inner - inner.mean(0)).float())[:50]
    for width in (8, 32):
        ours = project(vectors.astype(np.float16), width)[:50]
        assert ours.shape[1] == width and torch.allclose(ours @ ours.T, unit @ unit.T, atol=0.01)


def test_the_teacher_gives_sentence_transformers_vectors_and_computes_each_once(
    foreign_model, tmp_path, monkeypatch
):
    texts = ["water", "The river flows north.", "يجري النهر", "a", "", "Sunlight looks white"]
    wanted = SentenceTransformer(foreign_model).encode(texts, normalize_embeddings=True)
    teacher, asked, encode = Teacher(foreign_model, tmp_path, CPU), [], Teacher.encode
    monkeypatch.setattr(Teacher, "encode", lambda *given: asked.append(given[1]) or encode(*given))
    teacher.vectors(texts[:2])
    assert np.allclose(Teacher(foreign_model, tmp_path, CPU).vectors(texts), wanted, atol=0.02)
    assert asked == [texts[:2], texts[2:]]

    for path in teacher.folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert np.allclose(teacher.vectors(texts), wanted, atol=0.02) and asked[-1] == texts

    other = SentenceTransformer(foreign_model)
    next(other.parameters()).data[7] += 1
    other.save(str(tmp_path / "other"))
    assert Teacher(str(tmp_path / "other"), tmp_path, CPU).folder != teacher.folder


def test_a_model_of_text_vectors_alone_is_stock_learns_and_says_what_it_is(tiny, foreign_model):
    alone = {"recipe_options": {"masked_weight": 0}, "max_steps": 20, "eval_steps": 20}
    result = run_pretraining(tiny.replace(teacher=foreign_model, **alone))
    before, after = (rows.similarity.values for _, rows in result.table("eval").groupby("step"))
    assert (after > before + 0.05).all()
    texts = ["The river flows north.", "نهر"]
    theirs = SentenceTransformer(str(result.folder / "model")).encode(
        texts, normalize_embeddings=True
    )
    assert np.allclose(result.embed(texts), theirs, atol=1e-5)
    card = (result.folder / "model/README.md").read_text()
    assert "not trained" in card and "foreign_model0" in card and "fill-mask" not in card
    assert not any("cls." in name for name in weights(result))
    assert type(result.model()).__name__ == result.model().config.architectures[0] == "BertModel"
    assert not any("loss" in name for name in result.metrics["headline"])
    assert "held-out loss" not in conclusion(result)
    with pytest.raises(InputError, match="no trained masked head"):
        result.fill("a <mask>")


@pytest.mark.parametrize("taught", [False, pytest.param(True, marks=pytest.mark.release)])
def test_a_stopped_run_resumes_to_the_same_weights(
    tiny, foreign_model, interrupt, monkeypatch, taught
):
    settings = tiny.replace(recipe="embed", teacher=foreign_model * taught)
    whole = run_pretraining(settings.replace(run_dir=f"{tiny.run_dir}2"))
    interrupt(settings)
    steps, step = [], PretrainJob.step
    monkeypatch.setattr(PretrainJob, "step", lambda job, n: steps.append(n) or step(job, n))
    resumed, wanted = weights(run_pretraining(settings)), weights(whole)
    assert steps[1:] == [*range(3, 9)] and all(torch.equal(resumed[n], wanted[n]) for n in wanted)
    assert torch.equal(whole.embed("A river"), run_pretraining(settings).embed("A river"))


def test_the_micro_batch_does_not_change_the_gradient(tiny):
    def gradient(micro_batch):
        settings = tiny.replace(recipe="embed", micro_batch=micro_batch, precision="fp32")
        job = make_job(settings, data := load_data(settings), 9)
        job.add_texts(random_targets(data, 32))
        sum(job.loss(batch) for batch in job.prepare(2)).backward()
        return job.network.get_input_embeddings().weight.grad

    assert torch.allclose(gradient(1), gradient(8), atol=1e-4)


def test_a_text_loss_of_ones_own_trains_the_model(tiny):
    sizes = []

    def cosine(vectors, targets, recipe):
        sizes.append(vectors.shape[1])
        return 1 - (vectors * targets[: len(vectors)]).sum(1).mean()

    result = run_pretraining(tiny.replace(recipe="embed"), Method(text_loss=cosine))
    assert set(sizes) == {32} and list(result.functions) == ["text_loss"]


def test_embed_goes_with_the_memory_and_with_a_bench(tiny):
    settings = tiny.replace(recipe="embed", ngram_memory=True, ngram_table_rows=101)
    result = run_pretraining(settings)
    assert "ngram_" in (result.folder / "model/config.json").read_text()
    assert (result.folder / "model/modules.json").is_file()
    assert run_pretraining(settings.replace(bench=1)).metrics["tokens_per_second"] > 0


def test_max_minutes_plans_with_the_teachers_time(tiny, foreign_model, monkeypatch):
    monkeypatch.setattr(lesson, "seconds_for_targets", lambda *_, **__: lambda steps: 1000.0)
    assert (
        run_pretraining(tiny.replace(teacher=foreign_model, max_minutes=0.1)).metrics["steps"] == 1
    )


def test_the_targets_time_grows_with_the_steps_up_to_its_limits(tiny, foreign_model, tmp_path):
    teacher = Teacher(foreign_model, tmp_path, CPU)
    seconds = seconds_for_targets(load_data(tiny), EMBED, teacher.encode)
    assert 0 < seconds(100) < seconds(1000) < seconds(10**7) == seconds(10**8)


def test_a_teacher_stored_in_half_precision_computes_in_a_native_one(foreign_model, tmp_path):
    SentenceTransformer(foreign_model).half().save(str(tmp_path / "half"))
    model = Teacher(str(tmp_path / "half"), tmp_path, CPU).model
    assert next(model.parameters()).dtype == (torch.bfloat16 if has_bf16(CPU) else torch.float32)


def test_with_nothing_held_out_a_run_still_ends(tiny, foreign_model):
    result = run_pretraining(tiny.replace(teacher=foreign_model, holdout_chunks=0, max_steps=1))
    assert "short texts" in conclusion(result) and result.table("eval").empty


def test_a_sweep_takes_a_text_loss_and_says_what_it_judges_by(tiny):
    def cosine(vectors, targets, recipe):
        return -(vectors * targets[: len(vectors)]).sum(1).mean()

    arms = {"baseline": {}, "cosine": {"method": Method(text_loss=cosine)}}
    assert "not ranked" in sweep(tiny.replace(recipe="embed", max_steps=1), arms, seeds=1).verdict


@pytest.mark.parametrize("letters", [True, False])
def test_a_teacher_with_no_words_of_a_language_is_refused(tiny, foreign_model, tmp_path, letters):
    folder = shutil.copytree(foreign_model, tmp_path / "english")
    content = json.loads((folder / "tokenizer.json").read_bytes())
    arabic = re.compile("[ء-ي]{2}" if letters else "[ء-ي]")
    vocabulary = content["model"]["vocab"].items()
    content["model"]["vocab"] = {f"[{n}]" if arabic.search(t) else t: n for t, n in vocabulary}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    settings = tiny.replace(teacher=folder)
    with pytest.raises(InputError, match="english has no words of Arabic"):
        run_pretraining(settings)
    assert not list(settings.cache.glob("teacher-*/*"))
    Teacher(str(folder), tmp_path, CPU).check_languages(load_data(settings.replace(share=0.0)))


def test_a_changed_teacher_is_another_model(tiny, foreign_model, tmp_path):
    settings = tiny.replace(
        teacher=shutil.copytree(foreign_model, tmp_path / "teacher"), max_steps=1
    )
    run_pretraining(settings)
    other = SentenceTransformer(settings.teacher)
    next(other.parameters()).data[7] += 1
    other[0].auto_model.save_pretrained(settings.teacher)
    with pytest.raises(InputError, match="teacher"):
        run_pretraining(settings)


def test_what_could_not_count_is_refused(tiny, foreign_model):
    for changes, words in [
        ({"teacher": foreign_model, "recipe": "reference"}, "does not go with"),
        ({"teacher": foreign_model, "recipe_options": {"text_weight": 0}}, "text_weight is 0"),
        ({"recipe_options": {"temperature": 0.3}}, "text_weight is 0"),
        ({"recipe": "embed", "recipe_options": {"pair_weight": 2}}, "pair_weight"),
        ({"recipe": "embed", "recipe_options": {"ballast": 2}}, "ballast"),
        ({"pairs": "nowhere.tsv"}, "nowhere.tsv"),
        ({"teacher": "./nowhere"}, "no such file"),
    ]:
        with pytest.raises(InputError, match=words):
            run_pretraining(tiny.replace(**changes))
    with pytest.raises(InputError, match="text_loss would have no effect"):
        run_pretraining(tiny, Method(text_loss=lambda vectors, targets, recipe: 0))
    alone = {"recipe": "embed", "recipe_options": {"masked_weight": 0}}
    with pytest.raises(InputError, match="mask would have no effect"):
        run_pretraining(tiny.replace(**alone), Method(mask=lambda a, b, c, d: 0))
    with pytest.raises(InputError, match="Name tasks"):
        sweep(tiny, {"masked": {}, "alone": alone})
