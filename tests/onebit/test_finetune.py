import json
import re
import signal
import sys
from collections import Counter
from contextlib import suppress
from math import prod

import numpy as np
import pytest
import torch

from nawah_lib.cli import main
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.onebit import (
    create_adapter,
    finetune,
    load_model,
    load_tokenizer,
    lora_parameters,
    standin,
)
from nawah_lib.onebit.architecture import FAMILIES
from nawah_lib.onebit.data import Example, Examples, read_examples
from nawah_lib.onebit.finetune import FinetuneJob
from nawah_lib.onebit.layers import PackedLinear
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, Stopped
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.stages.lora_probe.results import conclusion, loss_verdict
from nawah_lib.stages.lora_probe.settings import FinetuneSettings, ProbeSettings
from nawah_lib.stages.lora_probe.stage import load_examples, run_finetune, run_lora_probe
from nawah_lib.training import devices
from nawah_lib.training.dry_step import dry_step
from tests.corpus.files import serve
from tests.onebit.oracles import read_tensors, rewrite

PAIRS = [{"prompt": f"Question {number}?", "answer": "نعم yes"} for number in range(30)]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def words(models):
    return load_tokenizer(models["qwen3"])


@pytest.fixture
def examples(words, tmp_path):
    def load(content, name="data.jsonl", **values):
        path = tmp_path / name
        path.write_bytes(content) if isinstance(content, bytes) else jsonl(path, content)
        return load_examples(FinetuneSettings(train_data=path, **values), words, 4096, Counter())

    return load


def test_every_token_of_a_text_is_predicted_once_and_held_out_texts_stay_out(examples, words):
    texts = [f"Passage {number} says a little." for number in range(40)]
    found = examples([{"text": text} for text in texts], seq_len=16)

    def documents(part):
        ids = np.concatenate([part[0].ids[:1], *(example.ids[1:] for example in part)])
        return [
            words.decode(d.tolist())
            for d in np.split(ids, np.flatnonzero(ids == words.eos) + 1)[:-1]
        ]

    train, held = documents(found.train), documents(found.held_out)
    assert sorted(train + held) == sorted(texts)
    assert 4 <= len(held) <= 5
    assert max(len(example.ids) for example in found.train) == 17


def test_one_long_text_still_gives_a_held_out_part(examples):
    found = examples(" ".join(map(str, range(300))).encode(), "book.txt", holdout_tokens=50)
    assert sum(len(example.ids) for example in found.held_out) == 50
    assert len(found.train) > 5


def test_copies_of_held_out_pairs_are_not_trained_on(examples, tmp_path):
    for found in (
        examples(PAIRS * 3),
        examples(PAIRS, valid_data=jsonl(tmp_path / "valid.jsonl", PAIRS[:4])),
    ):
        train, held = (
            {example.prompt for example in part} for part in (found.train, found.held_out)
        )
        assert held and not train & held
        assert len(train | held) == 30


def articles(count, length=150):
    random, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(word) for word in random.choice(letters, (count * length, 4))]
    return [" ".join(words[at : at + length]) for at in range(0, len(words), length)]


def texts_of(sequences, words):
    return words.decode(np.concatenate([one.ids[1:] for one in sequences]).tolist())


@pytest.mark.parametrize("seed", range(3))
def test_long_articles_that_come_twice_are_compared_before_they_are_split(examples, words, seed):
    found = examples([{"text": text} for text in articles(10) * 2], holdout_tokens=100, seed=seed)
    held, train = (texts_of(part, words).split() for part in (found.held_out, found.train))
    assert (found.copies, found.leaks.count) == (1, 0)
    assert len(held) > 15 and " ".join(held[1:6]) not in " ".join(train)


def test_near_copies_stay_in_training_and_out_of_the_score(examples, words):
    texts = articles(40, 20)
    copies = [text.upper() for text in texts[:20]]
    found = examples([{"text": text} for text in texts + copies], holdout_tokens=10**6)
    held, train = (texts_of(part, words).lower() for part in (found.held_out, found.train))
    assert found.copies == 0 and 0 < found.leaks.share < 1
    assert not [text for text in texts if text[5:] in held and text[5:] in train]


@pytest.mark.parametrize(("leaked", "scored"), [(1, 20), (5, 15), (20, 0)])
def test_valid_data_is_scored_whole_up_to_a_tenth_leaked(examples, tmp_path, leaked, scored):
    instruction = "Read the text below with great care, and then say in one word what it is: "
    pairs = [{"prompt": instruction + text, "answer": "noise"} for text in articles(40, 3)]
    valid = [pair | {"answer": "Noise!"} for pair in pairs[20 - leaked :][:20]]
    found = examples(
        pairs[:20], valid_data=jsonl(tmp_path / "valid.jsonl", valid), holdout_tokens=10**6
    )
    assert (len(found.train), len(found.held_out)) == (20, scored)
    assert found.leaks.share == pytest.approx(leaked / 20, abs=0.01)


@pytest.mark.parametrize("forms", [["{q}\n{a}"], ["{a}\n{q}", "{b} {q}"], ["{a} {q} {b}", "{q}"]])
def test_a_shared_instruction_is_no_leak_and_hides_none(forms, examples, tmp_path):
    (a, b), queries = articles(2, 20), articles(100, 4)[20:]
    prompts = [forms[n % len(forms)].format(a=a, b=b, q=q) for n, q in enumerate(queries)]
    pairs = [{"prompt": prompt, "answer": "noise"} for prompt in prompts]
    valid = [pair | {"prompt": pair["prompt"].upper()} for pair in pairs[:6]] + pairs[60:]
    found = examples(pairs[:60], valid_data=jsonl(tmp_path / "valid.jsonl", valid))
    assert sorted(example.prompt for example in found.held_out) == sorted(prompts[60:])


@pytest.mark.parametrize("chats", [False, True])
def test_too_much_data_is_sampled_throughout_and_encoded_once(
    chats, words, tmp_path, capsys, monkeypatch
):
    texts, plain, encoded = articles(400, 3), words._plain, []
    rows = [{"prompt": text, "answer": "a"} if chats else {"text": text} for text in texts]
    parts = {"a": [*rows[:300], {}], "b": [], "c": rows[300:]}
    files = [str(jsonl(tmp_path / f"{name}.jsonl", part)) for name, part in parts.items()]
    monkeypatch.setattr(words, "_plain", lambda text: encoded.append(text) or plain(text))

    def read(**limit):
        encoded.clear()
        found = read_examples(files, words, ReadOptions(on_error="skip"), counts=counts, **limit)
        assert len(encoded) == len(found) * (1 + chats)
        places = [texts.index(one.prompt or words.decode(one.ids.tolist())) for one in found]
        return places, [len(one.ids) for one in found]

    counts = Counter()
    total = sum(read()[1])
    assert read(max_tokens=total)[0] == list(range(400))
    assert "max_tokens" not in capsys.readouterr().err
    counts.clear()
    places, sizes = read(max_tokens=total // 10)
    assert places == sorted(set(places)) and 0 <= sum(sizes) - total // 10 < max(sizes)
    assert np.bincount(np.array(places) // 100) == pytest.approx([10] * 4, abs=2)
    assert counts.total() == 401 - len(places) and "max_tokens" in capsys.readouterr().err


def test_remote_files_share_max_tokens_from_their_starts(words):
    texts = articles(200, 30)
    lines = [json.dumps({"text": text}) for text in texts]
    parts = {"/a.jsonl": lines[:100], "/b.jsonl": lines[100:]}
    with serve({x: "\n".join([*parts[x], "broken"]).encode() for x in parts}) as (address, _):
        found = read_examples([address + name for name in parts], words, max_tokens=1200)
    places, half = [texts.index(words.decode(x.ids.tolist())) for x in found], len(found) // 2
    assert places == [*range(len(found) - half), *range(100, 100 + half)] and half > 3


@pytest.mark.parametrize("kind", ["auto", "text"])
def test_a_file_with_no_training_text_does_not_stop_the_others(kind, words, tmp_path):
    for name, splits in {"a": ["train"] * 3, "b": ["test"] * 2, "c": []}.items():
        jsonl(tmp_path / f"{name}.jsonl", [{"text": "A text.", "split": one} for one in splits])
    found = read_examples([str(tmp_path)], words, data_kind=kind, counts=(counts := Counter()))
    assert (len(found), counts) == (3, {"other_split": 2})


def test_a_single_pair_is_trained_on_with_a_warning(examples, words, capsys):
    found = examples(PAIRS[:1])
    ((ids, scored, *_),) = found.train
    assert words.decode(ids[:scored].tolist()) == "Question 0?\n"
    assert ids[scored:].tolist() == [*words.encode("نعم yes"), words.eos]
    assert found.held_out == [] and "too little data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"Prompt": "سؤال", "answer": 4}\r\n\r\n'.encode()),
        ("a.json", '[\n{"prompt": "سؤال", "completion": "4"}\n]'.encode("utf-16")),
        ("a.csv", "My data\nprompt;answer\nسؤال;4\n".encode()),
    ],
)
def test_pairs_are_read_as_people_save_them(examples, name, content):
    clean = examples([{"prompt": "سؤال", "answer": "4"}]).train[0]
    assert examples(content, name).train[0].ids.tolist() == clean.ids.tolist()


@pytest.mark.parametrize(
    ("rows", "values", "cause"),
    [
        ([PAIRS[0], {"prompt": "a"}], {}, r"line 2: no field 'answer'"),
        ([PAIRS[0], {"prompt": "a", "answer": None}], {}, "line 2: the answer is None"),
        ([PAIRS[0], {"prompt": "a\ud800", "answer": "b"}], {}, "line 2"),
        ([{"question": "a", "answer": "b"}], {}, "set prompt_key"),
        (PAIRS, {"seq_len": 4}, "Raise seq_len"),
        ([], {}, "empty"),
    ],
)
def test_bad_data_is_refused_with_its_place(examples, rows, values, cause):
    with pytest.raises(InputError, match=f"data.jsonl.*{cause}"):
        examples(rows, **values)


def test_bad_records_can_be_skipped_and_long_answers_are_truncated(examples, capsys):
    rows = [{"prompt": "a", "answer": "word " * 99}, {"prompt": "b"}]
    found = examples(rows, on_error="skip", seq_len=20, holdout_tokens=0)
    assert [len(example.ids) for example in found.train] == [21]
    err = capsys.readouterr().err
    assert "1 missing_text" in err and "seq_len" in err


def test_a_chat_template_wraps_the_prompt_and_only_its_own_control_tokens_count(models, tmp_path):
    template = (
        "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|endoftext|>assistant:{% endif %}"
    )
    path = rewrite(models["qwen3"], tmp_path / "chat.gguf", {"tokenizer.chat_template": template})
    chat, prompt = load_tokenizer(path), "Say <|endoftext|> {{ 1 }}"
    expected = [chat.eos, *chat.encode(f"user\n{prompt}"), chat.eos, *chat.encode("assistant:")]
    assert chat.encode_prompt(prompt) == expected
    assert expected.count(chat.eos) == 2
    assert chat.encode_prompt(prompt, chat=False) == chat.encode(f"{prompt}\n")


@pytest.mark.parametrize("name", ["qwen35", "qwen3"])  # With a pair on the head, and without
def test_checkpointed_blocked_and_accumulated_gradients_are_the_plain_ones(
    name, models, adapters, monkeypatch
):
    random = np.random.default_rng(0)
    pool = [Example(random.integers(400, size=n, dtype=np.int32), n // 3) for n in (9, 14, 6, 20)]
    plain, model = (load_model(models[name], adapters[name]) for _ in range(2))
    total, each = 0, []
    for ids, scored, *_ in pool:
        ids = torch.tensor(ids).long()
        logits = plain(ids[None]).logits[0, scored - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[scored:], reduction="sum") / 34
        each.append(torch.nn.functional.cross_entropy(logits, ids[scored:]).item())
    total.backward()
    monkeypatch.setattr(finetune, "block_rows", lambda *_: 5)
    job = FinetuneJob(model.train(), Examples(pool, pool, []), 1, grad_accum=2)
    calls, rows = [], []
    model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    model.lm_head.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    for batch in job.prepare(0):
        job.loss(batch).backward()
    assert (len(calls), max(rows)) == (4, 5)  # Each micro-batch runs a block twice.
    gradients = [[p.grad for p in lora_parameters(m).values()] for m in (model, plain)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
    with torch.no_grad():
        assert job.evaluate() == [{"loss": pytest.approx(total.item(), abs=1e-5), "tokens": 34}]
    assert job.held_out_losses[0] == pytest.approx(each, abs=1e-5)


@pytest.mark.parametrize(("target", "runs"), [("blk.1.attn_v", [1, 2]), ("blk.0.attn_v", [2, 2])])
def test_the_backward_pass_goes_down_to_the_first_pair_and_no_further(
    target, runs, models, tmp_path
):
    create_adapter(models["qwen3"], tmp_path / "a.gguf", target)
    model, calls = load_model(models["qwen3"], tmp_path / "a.gguf").train(), []
    for index, block in enumerate(model.model.layers):
        block.input_layernorm.register_forward_hook(lambda *_, index=index: calls.append(index))
    pool = [Example(np.arange(9, dtype=np.int32))]
    job = FinetuneJob(model, Examples(pool, [], []), 1)
    job.loss(job.prepare(0)[0]).backward()
    assert [calls.count(0), calls.count(1)] == runs
    assert lora_parameters(model)[f"{target}.weight.lora_b"].grad.abs().max() > 0


def test_the_command_teaches_an_answer(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "pairs.jsonl", PAIRS)
    before = models["qwen3"].read_bytes()
    options = ["--steps", "20", "--learning-rate", "5e-3", "--targets", "ffn_*", "attn_v"]
    assert main(["finetune", str(models["qwen3"]), "pairs.jsonl", *options]) == 0
    folder = tmp_path / "outputs" / "finetune"
    samples, held_out = read_csv(folder / "samples.csv"), read_csv(folder / "eval.csv")
    assert set(samples.after) == {"نعم yes"} and "نعم yes" not in set(samples.before)
    assert held_out.step.tolist() == [0, 10, 20]
    assert held_out.loss.iloc[-1] < held_out.loss.iloc[0] / 10
    assert len(read_tensors(folder / "adapter.gguf")) == 2 * 4 * 2
    assert "نعم yes" in (printed := capsys.readouterr().out) and "loss fell from" in printed
    assert all(f"Held-out loss at step {step}: " in printed for step in (0, 10, 20))
    assert models["qwen3"].read_bytes() == before


def test_by_default_chats_are_whole_and_seen_once_and_all_valid_data_is_scored(
    models, nawah, tmp_path
):
    pairs = [{"prompt": text, "answer": text[::-1]} for text in articles(12, 30)]
    files = jsonl(tmp_path / "a.jsonl", pairs[:5]), jsonl(tmp_path / "b.jsonl", pairs[5:])
    options = ["--valid-data", files[1], "--run-dir", tmp_path, "--new-tokens", 0]
    printed = nawah("finetune", models["qwen3"], files[0], *options)
    result, words = read_manifest(tmp_path / "finetune"), load_tokenizer(models["qwen3"])
    answers = [len(words.encode(pair["answer"])) + 1 for pair in pairs[5:]]
    assert set(result.table("eval").tokens) == {sum(answers)} and 2 * sum(answers) > 1024
    assert (result.metrics["steps"], result.metrics["left_out"]) == (3, {})
    assert printed.index("will take about") < printed.index("step 0")


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_with_the_released_sizes_is_kept_when_they_are_unset(
    finished, short_run, monkeypatch
):
    unset = FinetuneSettings(**short_run | {"eval_steps": None})
    released = unset.replace(seq_len=128, holdout_tokens=1024, eval_steps=10)
    steps = interrupt_at(monkeypatch, 0 if finished else 3)
    with suppress(Stopped):
        run_finetune(released)
    assert unset.identity() == released.identity()
    assert run_finetune(unset).settings["seq_len"] == 128 and steps == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="seq_len"):
        run_finetune(unset.replace(seq_len=64))


@pytest.mark.parametrize("name", ["qwen35", "qwen3"])
def test_prompts_of_other_lengths_are_continued_together_as_alone(name, models, adapters):
    model, words = load_model(models[name], adapters[name]), load_tokenizer(models[name])
    prompts = [[5, 6], list(range(30, 45)), [7]]
    alone = [finetune.generate(model, words, ids, 6) for ids in prompts]
    assert finetune.generate_each(model, words, prompts, 6) == alone and all(alone)


@pytest.fixture
def short_run(models, tmp_path):
    return {
        "run_dir": tmp_path / "run",
        "model": models["qwen3"],
        "train_data": jsonl(tmp_path / "pairs.jsonl", PAIRS[:7]),
        **{"steps": 5, "save_steps": 2, "eval_steps": 2, "new_tokens": 2},
    }


@pytest.mark.parametrize(
    "cause", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"]
)
def test_a_full_gpu_gives_advice_outside_the_steps_too(cause, short_run, monkeypatch):
    def fail(*_):
        raise RuntimeError(cause)

    monkeypatch.setattr(FinetuneJob, "held_out_metrics", fail)
    with pytest.raises(InputError, match="Out of memory .*seq_len"):
        run_finetune(FinetuneSettings(**short_run | {"new_tokens": 0}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_try_a_kernel", fail)
    with pytest.raises(InputError, match="Out of memory on GPU 0"):
        devices.choose_device()


def interrupt_at(monkeypatch, stop, number=signal.SIGINT):
    """Raise a signal in one step, once. Return the list of all the steps that are taken."""
    prepare, steps = FinetuneJob.prepare, []

    def interrupted(job, step):
        if job.steps > 1:  # Not a dry step
            steps.append(step)
            if len(steps) == stop:
                signal.raise_signal(number)
        return prepare(job, step)

    monkeypatch.setattr(FinetuneJob, "prepare", interrupted)
    return steps


def patch_the_mlp(monkeypatch):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

    forward = Qwen3MLP.forward
    monkeypatch.setattr(Qwen3MLP, "forward", lambda mlp, hidden: forward(mlp, hidden) / 2)


def test_a_trained_adapter_is_not_reused_under_patched_code(short_run, monkeypatch):
    first = run_finetune(settings := FinetuneSettings(**short_run | {"steps": 1}))
    assert run_finetune(settings).outputs == first.outputs
    patch_the_mlp(monkeypatch)
    with pytest.raises(InputError, match="dry step.*force"):
        run_finetune(settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dry_step_repeats_and_sees_the_backward_pass(family, monkeypatch):
    first, second = (dry_step(lambda: finetune.dry_job(family)) for _ in range(2))
    multiply = PackedLinear.multiply
    monkeypatch.setattr(PackedLinear, "multiply", lambda *call: multiply(*call) * (1 + call[2]))
    patched = dry_step(lambda: finetune.dry_job(family))
    assert first == second and patched["loss"] == first["loss"]
    assert patched["grad_norm"] > 1.5 * first["grad_norm"]


def test_only_samples_csv_quotes_the_data_and_no_file_names_its_folder(short_run, tmp_path):
    jsonl(short_run["train_data"], [pair | {"system": "Our secret rule."} for pair in PAIRS[:7]])
    folder = run_lora_probe(ProbeSettings(**short_run | {"steps": 1})).folder
    files = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    quoting = [
        name for name, data in files.items() if b"Question" in data or "نعم".encode() in data
    ]
    assert quoting == ["samples.csv"]
    assert [name for name, data in files.items() if b"secret rule" in data] == ["adapter.gguf"]
    assert not [name for name, data in files.items() if bytes(tmp_path.parent) in data]


def test_a_stopped_run_resumes_to_the_uninterrupted_one(short_run, tmp_path, monkeypatch, capsys):
    settings, state = FinetuneSettings(**short_run), torch.get_rng_state()
    whole = run_finetune(settings.replace(run_dir=tmp_path / "whole")).folder
    steps = interrupt_at(monkeypatch, 3, signal.SIGTERM)
    with pytest.raises(Stopped, match="step 3"):
        run_finetune(settings)
    assert not (settings.folder / "manifest.json").exists()
    with pytest.raises(InputError, match="rank"):
        run_finetune(settings.replace(rank=2))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="dry step"):
        patch_the_mlp(patch)
        run_finetune(settings)
    run_finetune(settings)
    assert steps == [0, 1, 2, 3, 4] and "from step 3" in capsys.readouterr().out
    for name in ("adapter.gguf", "eval.csv", "samples.csv"):
        assert (settings.folder / name).read_bytes() == (whole / name).read_bytes()
    resumed, straight = (read_manifest(one).metrics for one in (settings.folder, whole))
    for name in ("held_out_loss_before", "held_out_loss_after"):
        assert resumed[name] == straight[name] > 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.release
def test_stop_in_a_kernel_is_one_line_and_the_cell_then_resumes(short_run, tmp_path):
    from jupyter_client import KernelManager

    whole = run_finetune(FinetuneSettings(**short_run | {"run_dir": tmp_path / "whole"}))
    setup = f"""
import json, time
from nawah_lib.stages.lora_probe.stage import FinetuneSettings, FinetuneJob, run_finetune
prepare = FinetuneJob.prepare
def slowly(job, step):
    if step == 2:
        print("Press Stop", flush=True)
        while not Path({str(tmp_path / "pressed")!r}).exists():
            time.sleep(0.05)
    return prepare(job, step)
from pathlib import Path
FinetuneJob.prepare = slowly
settings = FinetuneSettings(**json.loads({json.dumps(short_run, default=str)!r}))
"""
    manager, printed = KernelManager(), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()

    def watch(message):
        printed.append(message["content"].get("text", ""))
        if "Press Stop" in printed[-1]:
            manager.interrupt_kernel()
            (tmp_path / "pressed").touch()

    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        cells = (setup, "run_finetune(settings)", "run_finetune(settings)")
        options = {"output_hook": watch, "timeout": 300, "stop_on_error": False}
        _, stopped, again = (client.execute_interactive(c, **options)["content"] for c in cells)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    (line,) = stopped["traceback"]
    assert line.startswith("Stopped at step 3 of 5") and again["status"] == "ok"
    assert "from step 3" in "".join(printed)
    trained = short_run["run_dir"] / "finetune/adapter.gguf"
    assert trained.read_bytes() == (whole.folder / "adapter.gguf").read_bytes()


def test_force_keeps_the_old_result_until_the_new_one_is_whole(short_run, monkeypatch):
    settings = FinetuneSettings(**short_run)
    folder = run_finetune(settings).folder
    before = {path: path.read_bytes() for path in folder.glob("[!.]*/**/*") if path.is_file()}
    before |= {path: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}
    forced = settings.replace(force=True)
    with pytest.raises(InputError, match="learning rate"):
        run_finetune(forced.replace(learning_rate=1e30))
    steps = interrupt_at(monkeypatch, 3)
    with pytest.raises(Stopped):
        run_finetune(forced.replace(steps=4))
    assert {path: path.read_bytes() for path in before} == before
    assert run_finetune(forced.replace(steps=4)).metrics["steps"] == 4 == len(steps)
    kept = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert kept == ["step-00000003", "step-00000004"]
    (old,) = folder.parent.glob("set-aside/*/adapter.gguf")
    assert old.read_bytes() == before[folder / "adapter.gguf"]


def test_leaked_valid_data_is_remarked_on_and_gives_no_verdict(short_run, tmp_path, capsys):
    (book := tmp_path / "book.txt").write_text(articles(1)[0])
    values = {"train_data": book, "valid_data": book, "holdout_tokens": 100, "steps": 1}
    metrics = run_finetune(FinetuneSettings(**short_run | values)).metrics
    (remark,) = loss_verdict(metrics)
    assert "(100.0%) are also in the training text" in remark and "no verdict" in remark
    assert remark in capsys.readouterr().err and metrics["held_out_loss_after"] is None


def test_a_loss_that_hardly_moved_is_no_finding(short_run, tmp_path):
    values = {"train_data": jsonl(tmp_path / "many.jsonl", PAIRS), "steps": 1}
    result = run_finetune(FinetuneSettings(**short_run | values, learning_rate=1e-7))
    assert result.metrics["held_out_loss_after"] == pytest.approx(
        result.table("eval").loss.iloc[-1]
    )
    assert "inconclusive" in loss_verdict(result.metrics)[0]
    for change, words in [
        ({"value": 0.3, "low": 0.1, "high": 0.5, "general": False}, "rose from"),
        ({"value": -0.3, "low": -0.7, "high": 0.1, "general": False}, "inconclusive"),
        (None, "no finding"),
    ]:
        assert words in loss_verdict(result.metrics | {"held_out_change": change})[0]
    result.metrics.update(stand_in=False, probe_loss={"SSM": 1.0}, size={"weights": 9})
    for value, answer in [
        (-0.3, "Yes: .* improved"),
        (-0.001, "Yes, in .* no clear"),
        (1, ".*worse"),
    ]:
        bounds = {"low": value - 1e-4, "high": value + 1e-4, "general": False}
        result.metrics["held_out_change"] = {"value": value, **bounds}
        assert re.match(answer, conclusion(result))


@pytest.mark.parametrize(
    "name", ["micro_batch", "grad_accum", "seq_len", "steps", "rank", "new_tokens", "context"]
)
def test_a_size_of_a_billion_is_refused_with_its_limit(name):
    with pytest.raises(InputError, match=rf"{name} is 1000000000.*less than or equal to \d+"):
        ProbeSettings(**{name: 10**9})
    with pytest.raises(InputError, match="the limit is 65,536"):
        ProbeSettings(micro_batch=4096, grad_accum=4096)


def test_another_probe_reuses_the_training_and_other_training_needs_force(short_run, monkeypatch):
    settings = ProbeSettings(**short_run)
    first = run_lora_probe(settings)
    assert first.metrics["headline"]["Probes passed"] == "ATTENTION"
    with monkeypatch.context() as patch:
        steps = interrupt_at(patch, 0)
        again = run_lora_probe(settings.replace(target="blk.0.attn_v.weight", context=24))
    assert not steps and not (first.folder.parent / "set-aside").exists()
    assert again.outputs["adapter.gguf"] == first.outputs["adapter.gguf"]
    assert again.metrics["held_out_loss_after"] == first.metrics["held_out_loss_after"]
    assert again.outputs["probe.csv"] != first.outputs["probe.csv"]
    with pytest.raises(InputError, match="force"):
        run_lora_probe(settings.replace(steps=1))
    with pytest.raises(InputError, match="adapter.gguf"):
        run_lora_probe(settings.replace(adapter=first.folder / "adapter.gguf", force=True))
    with pytest.raises(InputError, match="blk.0.ssm_alpha"):
        run_lora_probe(settings.replace(mode="ssm", steps=1, force=True))
    assert (first.folder / "checkpoints").is_dir()  # A run that cannot start destroys nothing.


def test_training_starts_from_a_given_adapter(short_run, adapters):
    settings = FinetuneSettings(**short_run | {"adapter": adapters["qwen3"], "steps": 1})
    trained, given = (
        read_tensors(run_finetune(settings).folder / "adapter.gguf"),
        read_tensors(adapters["qwen3"]),
    )
    assert trained.keys() == given.keys()
    for name, (data, _) in given.items():
        assert np.abs(trained[name][0] - data).max() == pytest.approx(2e-4, rel=0.01)


def test_an_adapter_that_lacks_the_probed_pair_is_trained_further(short_run, tmp_path):
    create_adapter(short_run["model"], given := tmp_path / "a.gguf", "attn_v", rank=2)
    result = run_lora_probe(ProbeSettings(**short_run | {"adapter": given, "steps": 1}))
    assert read_tensors(result.folder / "adapter.gguf").keys() == read_tensors(given).keys()


def test_without_a_model_the_stage_builds_a_stand_in(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(standin, "STAND_IN", shapes["qwen35"])
    state = torch.get_rng_state()
    manifest = run_lora_probe(ProbeSettings(run_dir=tmp_path, steps=4, seq_len=32, max_tokens=2000))
    assert torch.equal(torch.get_rng_state(), state)
    assert {"probe.csv", "train.csv", "adapter.gguf", "stand-in.gguf"} < set(manifest.outputs)
    assert {"gradients.png", "loss.png", "memory.png"} < set(manifest.outputs)
    report = read_csv(manifest.folder / "probe.csv").query("key == 'FINAL_STATUS'")
    assert dict(zip(report["mode"], report.value, strict=True)) == {
        "SSM": "PASS",
        "ATTENTION": "PASS",
    }
    assert manifest.metrics["held_out_loss_after"] < manifest.metrics["held_out_loss_before"]
    assert manifest.metrics["samples"][0]["prompt"] == manifest.table("samples").prompt[0]
    stored = read_tensors(manifest.folder / "stand-in.gguf").values()
    assert manifest.metrics["size"]["packed_bytes"] == sum(data.nbytes for data, _ in stored)


def test_the_reference_shapes_have_their_models_sizes():
    sizes = [
        sum(prod(x.shape) for x in standin.layouts(s).values()) for s in standin.SHAPES.values()
    ]
    assert [round(size / 1e9, 1) for size in sizes] == [1.7, 26.9]
