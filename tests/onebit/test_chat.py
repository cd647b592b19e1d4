"""Chat data in its usual layouts, and talking to a model."""

import io
import json
import tracemalloc
from collections import Counter

import pytest
import torch

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.onebit import Chat, create_adapter, load_tokenizer
from nawah_lib.onebit.data import Examples, marked, read_examples
from nawah_lib.onebit.finetune import FinetuneJob
from nawah_lib.onebit.model import load_model
from nawah_lib.onebit.template import Turn
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.lora_probe import stage
from tests.onebit.oracles import CHATML, last_logits, llama, rewrite

SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n"


def messages(*contents, **more):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c, **more} for r, c in zip(roles, contents, strict=False)]


def exchange(prompt, answer, trained=True):
    answer = f"⟦{answer}<|im_end|>⟧" if trained else f"{answer}<|im_end|>"
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{answer}"


def write(folder, rows):
    (path := folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def read(converted, tmp_path, capsys):
    """Return a function from records to their marked examples, and the warnings."""

    def run(*rows, template=CHATML, **options):
        header = {"tokenizer.chat_template": template}
        words = load_tokenizer(rewrite(converted("qwen2", "Q8_0"), tmp_path / "m.gguf", header))
        capsys.readouterr()
        found = read_examples([write(tmp_path, rows)], words, **options)
        return [marked(example, words) for example in found], capsys.readouterr().err

    return run


TWO = exchange("One?", "واحد") + "\n" + exchange("Two?", "2")
ONLY_LAST = exchange("One?", "واحد", False) + "\n" + exchange("Two?", "2")
TURNS = messages("One?", "واحد", "Two?", "2")
SHAREGPT = [
    ("system", "Be brief."),
    ("human", "One?"),
    ("gpt", "واحد"),
    ("human", "Two?"),
    ("gpt", 2),
]
LAYOUTS = {
    "messages": ({"messages": TURNS, "id": "a7"}, TWO),
    "UltraChat": ({"prompt": "One?", "prompt_id": "f0e3", "messages": TURNS}, TWO),
    "ShareGPT": ({"conversations": [{"from": a, "value": b} for a, b in SHAREGPT]}, SYSTEM + TWO),
    "system beside": ({"system": "Be brief.", "messages": TURNS}, SYSTEM + TWO),
    "history": ({"instruction": "Two?", "output": "2", "history": [["One?", "واحد"]]}, TWO),
    "Alpaca": ({"instruction": "Add.", "input": "1+1", "output": "2"}, exchange("Add.\n\n1+1", 2)),
    "no input": ({"instruction": "Two?", "input": "", "output": "2"}, exchange("Two?", 2)),
    "only input": ({"input": "Two?", "output": "2"}, exchange("Two?", 2)),
    "Dolly": (
        {"instruction": "Add.", "context": "1+1", "response": "2", "category": "closed_qa"},
        exchange("Add.\n\n1+1", 2),
    ),
    "system": ({"system": "Be brief.", "prompt": "?", "response": "2"}, SYSTEM + exchange("?", 2)),
    "completion": ({"prompt": TURNS[:3], "completion": TURNS[3:]}, ONLY_LAST),
    "weight": ({"messages": messages("One?", "واحد", weight=0) + TURNS[2:]}, ONLY_LAST),
    "parts": (
        {"messages": messages([{"type": "text", "text": "Two?"}], "2")},
        exchange("Two?", 2),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_trains_only_the_assistant_and_drops_nothing(layout, read):
    record, expected = LAYOUTS[layout]
    assert read(record) == ([expected], "")


@pytest.mark.parametrize("layout", ["messages", "Alpaca", "system"])
def test_a_record_that_is_both_text_and_chat_is_refused_until_the_user_chooses(layout, read):
    record, as_chat = LAYOUTS[layout]
    record = record | {"text": "A document."}
    with pytest.raises(InputError, match="data.jsonl, line 1.*data_kind"):
        read(record)
    assert read(record, data_kind="chat")[0] == [as_chat]
    assert read(record, data_kind="text")[0] == ["A⟦ document.<|endoftext|>⟧"]


MARKS = [{"train": False}, {"training": False}, {"loss": False}, {"masked": True}, {"weight": "0"}]
MARKS += [{"mask": 1.0}, {"train": "no"}, {"ignore": True}, {"skip": True}]
MARKS += [{"step_loss_mask": 0}, {"has_loss": False}]


@pytest.mark.parametrize("mark", [*MARKS, {"label": False}, {"kto_tag": "False"}], ids=str)
def test_what_is_marked_as_not_for_training_is_context_or_left_out(mark, read):
    marked_turns = messages("One?", "واحد", **mark)
    assert read({"messages": marked_turns + TURNS[2:]}) == ([ONLY_LAST], "")
    kept, rejected = {"prompt": "Two?", "answer": "2", "label": 0}, {"messages": TURNS, **mark}
    found, warning = read(kept, rejected, {"messages": marked_turns})
    assert found == [exchange("Two?", 2)] and "2 marked" in warning
    with pytest.raises(InputError, match="data.jsonl.*marked"):
        read(rejected)


@pytest.mark.parametrize("start", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_greeting_before_the_first_prompt_is_only_context(start, read):
    greeting = {"role": "assistant", "content": "Hello."}
    (found,), _ = read({"messages": [*start, greeting, *messages("Two?", "2")]})
    assert "Hello." in found and found.count("⟦") == 1 and found.endswith(exchange("Two?", 2))


def test_a_field_that_is_the_answer_is_no_mark(read):
    found = read({"prompt": "Two?", "label": False}, answer_key="label")
    assert found == ([exchange("Two?", False)], "")


def test_answers_beyond_seq_len_are_counted(read):
    counts, whole = Counter(), read({"messages": TURNS * 5}, seq_len=1000)[0][0]
    (short,), _ = read({"messages": TURNS * 5}, seq_len=70, counts=counts)
    cut = counts["answers truncated at seq_len"]
    assert whole.count("<|im_end|>⟧") == 10 == short.count("<|im_end|>⟧") + cut


def test_naming_a_field_chooses_between_text_and_chat(read):
    record = {"prompt": "Two?", "text": "2", "body": "A document."}
    assert read(record, answer_key="text")[0] == [exchange("Two?", 2)]
    assert read(record, options=ReadOptions(text_key="body"))[0] == ["A⟦ document.<|endoftext|>⟧"]


def test_an_input_joins_the_prompt_under_chosen_keys_too(read):
    found, _ = read(LAYOUTS["Alpaca"][0], prompt_key="instruction", answer_key="output")
    assert found == [LAYOUTS["Alpaca"][1]]


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"prompt": "?", "answer": "2", "hint": "Add."}, "'hint' in 1 records"),
        ({"messages": messages("?", "2", reasoning="1+1")}, "'messages.reasoning' in 1"),
        ({"messages": TURNS, "tools": [{"name": "add"}]}, "'tools.name'"),
        ({"messages": TURNS[:3]}, "1 chats that end with an unanswered"),
        ({"text": "<|im_start|>user\nHi<|im_end|>"}, "parse_special"),
    ],
)
def test_text_that_is_not_trained_as_meant_is_named(record, warning, read):
    assert warning in read(record)[1]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": TURNS[:1]}, "no assistant's turn"),
        ({"messages": [*TURNS, {"role": "tool", "content": "4"}]}, "turn 5 has the role 'tool'"),
        ({"messages": messages("?", "2", tool_calls=[{}])}, "turn 1 calls a tool"),
        ({"messages": messages("?", None)}, "turn 2 has no content"),
        ({"messages": messages([{"type": "image"}], "2")}, "turn 1 has a part that is not text"),
        ({"messages": "Hello"}, "'messages' must be a list"),
        ({"prompt": "?", "answer": "2", "history": "Hi"}, "'history' must be"),
    ],
)
def test_a_chat_that_cannot_be_trained_is_refused_at_its_line(record, cause, read):
    with pytest.raises(InputError, match=f"data.jsonl, line 2: {cause}"):
        read({"messages": TURNS}, record)


def test_a_template_that_drops_a_turn_is_refused(read):
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match=r"line 1 .* leaves out a system turn"):
        read(LAYOUTS["system"][0], template=template)


def test_where_a_template_rewrites_history_each_answer_follows_its_own_prompt(read):
    thinking = CHATML.replace("assistant\n{% endif", "assistant\n<think></think>{% endif")
    opened = [
        text.replace("⟦", "<think></think>⟦") for text in (exchange("One?", "واحد"), ONLY_LAST)
    ]
    assert read({"messages": TURNS}, template=thinking)[0] == opened


def test_without_a_template_each_turn_is_a_line(read):
    found, _ = read(LAYOUTS["ShareGPT"][0], template=None)
    assert found == ["Be brief.\nOne?\n⟦واحد<|endoftext|>⟧Two?\n⟦2<|endoftext|>⟧"]


def test_ids_are_those_of_transformers_template_and_the_loss_is_the_answers(
    originals, converted, tmp_path
):
    import transformers

    path = converted("llama", "F16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(originals("llama"))
    (example,) = read_examples([write(tmp_path, [{"messages": TURNS}])], load_tokenizer(path))
    ids = tokenizer.apply_chat_template(TURNS, return_dict=False)[:-1]
    assert example.ids.tolist() == ids and ids.count(tokenizer.bos_token_id) == 1
    assert tokenizer.decode(example.ids[example.mask].tolist()) == "واحد<|im_end|>2<|im_end|>"
    model, inputs = load_model(path), torch.tensor([ids])
    expected = model(inputs, labels=inputs.where(torch.tensor(example.mask), -100)).loss
    model.lm_head.attach(torch.ones(1, 96), torch.zeros(400, 1), 1.0)
    job = FinetuneJob(model, Examples([example], [example], []), 1)
    assert job.evaluate()[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_control_tokens_count_only_in_documents_and_only_on_request(converted, tmp_path):
    words, text = load_tokenizer(converted("qwen2", "Q8_0")), "a<|im_end|>b"
    (end,) = words.encode("<|im_end|>", parse_special=True)
    for record, parse, count in [
        ({"text": text}, False, 0),
        ({"text": text}, True, 1),
        ({"messages": messages(text, text)}, True, 2),
    ]:
        (found,) = read_examples([write(tmp_path, [record])], words, parse_special=parse)
        assert found.ids.tolist().count(end) == count


@pytest.mark.parametrize("name", ["alpaca", "messages", "sharegpt", "system"])
def test_the_shared_chats_are_read_whole(name, shared, read):
    lines = (shared / f"inputs/chat/{name}.jsonl").read_text().splitlines()
    found, warnings = read(*map(json.loads, lines))
    assert (len(found), warnings) == (12, "")
    assert "sea<|im_end|>" in found[0] and "⟦aes<|im_end|>⟧" in found[0].lower()


def test_the_shared_answers_that_are_marked_false_are_only_context(shared, read):
    lines = (shared / "inputs/chat/not-for-training.jsonl").read_text().splitlines()
    found, warnings = read(*map(json.loads, lines))
    assert (len(found), warnings) == (len(lines), "")
    assert all("\nWRONG<|im_end|>" in text and text.count("⟦") == 1 for text in found)


def test_chat_takes_the_system_prompt_that_an_adapter_was_trained_with(converted, nawah, tmp_path):
    model, data = converted("llama", "Q4_0"), write(tmp_path, [LAYOUTS["system"][0]])
    nawah("finetune", model, data, "--run-dir", tmp_path, "--steps", 1, "--new-tokens", 0)
    adapter = tmp_path / "finetune/adapter.gguf"
    assert Chat(model, adapter).turns == [Turn("system", "Be brief.")]
    assert Chat(model, adapter, system="Be kind.").turns == [Turn("system", "Be kind.")]
    assert Chat(model).turns == []
    assert "Be brief" not in (tmp_path / "finetune/manifest.json").read_text()


@pytest.mark.parametrize(("answer", "opening"), [("<think>1+1</think>2", "<think>\n"), ("2", "")])
@pytest.mark.parametrize("condition", ["enable_thinking", "true"])
def test_chat_and_the_samples_think_if_the_adapter_was_trained_to(
    condition, answer, opening, converted, nawah, tmp_path, monkeypatch
):
    thought = f"{{{{ '<think>\\n' if {condition} }}}}"
    template = CHATML.replace("assistant\n{% endif", f"assistant\n{thought}{{% endif")
    header, sampled = {"tokenizer.chat_template": template}, []
    model = rewrite(converted("qwen2", "Q8_0"), tmp_path / "m.gguf", header)
    monkeypatch.setattr(stage, "generate_each", lambda *call: sampled.extend(call[2]) or ["text"])
    data = write(tmp_path, [{"prompt": "Two?", "answer": answer}])
    printed = nawah(
        "finetune", model, data, "--run-dir", tmp_path, "--steps", 1, "--prompts", "Two?"
    )
    chat, turns = Chat(model, tmp_path / "finetune/adapter.gguf"), [Turn("user", "Two?")]
    (example,) = read_examples([data], chat.vocabulary)
    assert chat._prompt(turns) == sampled[0] == example.ids[: example.scored].tolist()
    assert chat.vocabulary.decode(sampled[0]).endswith(f"assistant\n{opening}")
    assert f" {len(example.ids)} tokens" in printed.partition("⟦")[0]
    untuned = chat.vocabulary.decode(Chat(model)._prompt(turns))
    assert untuned.endswith("<think>\n") == (condition == "true")


def test_chat_refuses_an_unknown_pre_tokenizer_by_the_header(models, nawah, tmp_path):
    model = rewrite(models["qwen3"], tmp_path / "m.gguf", {"tokenizer.ggml.pre": "new"})
    assert "tokenizer.ggml.pre is new" in (error := nawah("chat", model, status=1))
    assert "again" not in error
    with pytest.raises(InputError, match="pre-tokenizer"):
        load_tokenizer(model)


def test_a_tied_embedding_is_copied_to_a_device_once(models):
    model = load_model(models["qwen3"], device="meta")
    assert model.lm_head.packed is model.model.embed_tokens.packed


def test_chat_refuses_an_adapter_of_another_base(converted, nawah, tmp_path, monkeypatch):
    create_adapter(converted("llama", "Q4_0"), tmp_path / "a.gguf")
    command = ["chat", converted("llama", "F16"), "--adapter", tmp_path / "a.gguf"]
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "--any-base" in nawah(*command, status=1)
    nawah(*command, "--any-base")


def test_a_fine_tune_shows_an_example_and_chat_gives_what_it_learnt(
    converted, nawah, tmp_path, monkeypatch
):
    model, data = converted("llama", "Q4_0"), write(tmp_path, [{"messages": TURNS}])
    options = ["--steps", 40, "--learning-rate", 0.01, "--holdout-tokens", 0, "--new-tokens", 0]
    printed = nawah("finetune", model, data, "--run-dir", tmp_path, "--save-steps", 40, *options)
    assert TWO in printed
    adapter = tmp_path / "finetune/adapter.gguf"
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffOne?\r\n\nTwo?\n/new\nOne?"))
    assert nawah("chat", model, "--adapter", adapter) == "واحد\n2\nواحد\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("One?\nOne?\n"))
    assert nawah("chat", model, "--adapter", adapter, "--separate") == "واحد\nواحد\n"


@pytest.mark.release
def test_the_adapter_answers_in_llama_cpp_merged_or_not_once_reasoning_is_off(
    converted, nawah, tmp_path
):
    thought = "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"
    template = CHATML.replace("assistant\n{% endif", f"assistant\n{thought}{{% endif")
    # llama.cpp turns thinking on only for a template that can write a turn's thought.
    earlier = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    template = template.replace("{{ m.content }}", earlier + "{% endif %}{{ m.content }}")
    model = rewrite(
        converted("qwen3", "Q8_0"), tmp_path / "m.gguf", {"tokenizer.chat_template": template}
    )
    data = write(tmp_path, [{"prompt": "Two?", "answer": "It is 2."}])
    options = ["--steps", 40, "--save-steps", 40, "--learning-rate", 0.01, "--new-tokens", 0]
    nawah("finetune", model, data, "--run-dir", tmp_path, *options)
    adapter, merged = tmp_path / "finetune/adapter.gguf", tmp_path / "merged.gguf"
    llama("llama-export-lora", "-m", model, "--lora", adapter, "-o", merged, "-t", 1)
    tuned, base = last_logits(model, adapter)[1], last_logits(model)[1]
    assert abs(last_logits(merged)[1] - tuned).max() < 0.01 < 1 < abs(base - tuned).max()
    once = ["-p", "Two?", "--single-turn", "--simple-io", "--temp", 0, "-n", 12, "-t", 1]
    for files in (["-m", merged], ["-m", model, "--lora", adapter]):
        assert "\nIt is 2.\n" in llama("llama-cli", *files, *once, "--reasoning", "off")
    assert "[Start thinking]" in llama("llama-cli", "-m", merged, *once)


@pytest.fixture
def talk(models, monkeypatch):
    """Return a chat, and a function that pipes it some input and returns the messages it kept."""
    chat = Chat(models["qwen3"], new_tokens=1, device="cpu")

    def pipe(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))
        chat.converse()

    return chat, pipe


def asked(chat):
    return [turn.content for turn in chat.turns if turn.role == "user"]


def test_a_message_between_triple_quotes_keeps_its_lines(talk):
    chat, pipe = talk
    pipe(b'One\n"""\r\n  def f():\r\n\n    """\n/new\n"""\n"""Three"""\n"""\n/new\n"""\n')
    assert asked(chat) == ["One", '  def f():\n\n    """\n/new', '"""Three"""', "/new"]
    with pytest.raises(InputError, match="line 2.*never closed"):
        pipe(b'One\n"""\nTwo\n')


@pytest.mark.parametrize(
    ("line", "times", "cause"),
    [
        (b"7", 5000, "has 5,00"),
        (b"word ", 8 << 20, "far too long"),
        (b"word ", 1 << 20, "far too long"),
        (b"caf\xe9", 1, "UTF-8"),
    ],
)
def test_chat_survives_a_message_that_it_refuses_in_little_memory(
    line, times, cause, talk, capsys, monkeypatch
):
    (chat, pipe), data, sizes = talk, b"One\n" + line * times + b"\nThree\n", []
    plain = chat.vocabulary._plain
    monkeypatch.setattr(
        chat.vocabulary, "_plain", lambda text, *more: sizes.append(len(text)) or plain(text, *more)
    )
    chat.reply("The kernels are loaded.")
    chat.restart()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="1 of the messages"):
            pipe(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert asked(chat) == ["One", "Three"] and cause in capsys.readouterr().err
    assert peak < 30 << 20 and max(sizes) < 100_000


def test_running_out_of_memory_gives_a_message_and_the_chat_continues(talk, models, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    chat, _ = talk
    first = chat.reply("One")
    hook = chat.model.model.layers[1].register_forward_pre_hook(fail)
    with hook, pytest.raises(InputError, match="Out of memory on cpu.*/new"):
        chat.reply("Two")
    assert asked(chat) == ["One"]
    chat.restart()
    assert chat.reply("One") == first
    monkeypatch.setattr(type(chat.model), "to", fail)
    with pytest.raises(InputError, match="qwen3.gguf does not fit.*--device cpu"):
        Chat(models["qwen3"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_full_gpu_gives_a_message(models):
    chat = Chat(models["qwen3"], new_tokens=2, device="cuda")
    first = chat.reply("One")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with pytest.raises(InputError, match="Out of memory on cuda"):
            chat.reply("7" * 4000)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    chat.restart()
    assert chat.reply("One") == first


@pytest.mark.parametrize("name", ["qwen3", "qwen35"])
def test_the_cache_spares_work_and_changes_no_token(name, models, adapters):
    chat, sizes = Chat(models[name], adapters[name], precision="fp32", device="cpu"), []
    chat.model.register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[1]))

    def continued(ids):
        sizes.clear()
        new, passes = (
            [token for _, token in zip(range(4), chat.tokens(ids), strict=False)],
            sizes[:],
        )
        with torch.no_grad():
            logits = chat.model(torch.tensor([ids + new[:-1]])).logits[0, -4:]
        assert new == logits.argmax(1).tolist()
        return ids + new, passes

    first, passes = continued(list(range(10, 30)))
    assert passes == [20, 1, 1, 1]
    assert continued([*first, 5, 6])[1] == [3, 1, 1, 1]
    assert continued([*first[:15], 7, 8])[1][0] == (2 if name == "qwen3" else 17)


def test_sampling_follows_its_seed_and_limits_are_told(models, capsys):
    def reply(seed, message="Hello"):
        return Chat(models["qwen3"], temperature=5.0, seed=seed, new_tokens=12).reply(message)

    assert reply(1) == reply(1) != reply(2)
    assert "--new-tokens" in capsys.readouterr().err
    with pytest.raises(InputError, match="the model takes 4,096"):
        reply(1, "7 " * 4000)
    with pytest.raises(InputError, match="temperature -1"):
        Chat(models["qwen3"], temperature=-1)
