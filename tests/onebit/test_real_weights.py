"""SmolLM2-135M-Instruct, as llama.cpp's quantiser packs it."""

from functools import cache

import pytest
import torch
import transformers

from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.onebit import Chat, convert_model, create_adapter, load_model, load_tokenizer
from nawah_lib.onebit.container import open_gguf
from nawah_lib.onebit.template import Turn
from tests.onebit.oracles import (
    TEXT,
    assert_gradients_match_peft,
    llama,
    llama_ids,
    with_random_b,
)

pytestmark = pytest.mark.release
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def original():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError:
        pytest.skip(f"needs {NAME} from the Hub or its cache")


@pytest.fixture(scope="module")
def packed(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    source = convert_model(NAME, folder / "F16.gguf", "F16").path

    @cache
    def quantised(kind):
        if kind != "F16":
            llama("llama-quantize", source, folder / f"{kind}.gguf", kind)
        return folder / f"{kind}.gguf"

    return quantised


@pytest.fixture(scope="module")
def texts():
    return {name: "\n".join(documents(paths))[:6000] for name, paths in sample_corpora().items()}


def test_ids_are_llama_cpps_and_transformers(packed, texts):
    words, tokenizer = (
        load_tokenizer(packed("F16")),
        transformers.AutoTokenizer.from_pretrained(NAME),
    )
    for text in (*texts.values(), TEXT, "It's  WE'LL\n\n\t12345 ٢٠٢٤ ½ e\u0301 عَرَبِيّ 🙂  "):
        assert words.encode(text) == llama_ids(packed("F16"), text) == tokenizer(text).input_ids
    turns = [Turn("user", TEXT), Turn("assistant", "نعم"), Turn("user", "Why?")]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert words.encode_prompt(turns) == expected


@pytest.mark.parametrize(("kind", "within"), [("F16", 1e-3), ("Q8_0", 0.03), ("Q4_0", 0.5)])
@torch.no_grad()
def test_the_loss_is_near_transformers(kind, within, original, packed, texts):
    words = load_tokenizer(packed(kind))
    ids = [torch.tensor([words.encode(text)[:192]]) for text in texts.values()]
    ours, theirs = (
        [model(one, labels=one).loss.item() for one in ids]
        for model in (load_model(packed(kind)), original)
    )
    assert ours == pytest.approx(theirs, abs=within)


def test_gradients_through_a_mixed_file_match_peft_on_the_expanded_model(packed, tmp_path):
    path = packed("Q4_K_M")
    assert set(open_gguf(path).shares) == {"F32", "Q8_0", "Q5_0", "Q4_K", "Q6_K"}
    create_adapter(path, tmp_path / "fresh.gguf", rank=3, alpha=5)
    ours = load_model(path, with_random_b(tmp_path / "fresh.gguf", tmp_path / "a.gguf"))
    dense = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )

    def unpermuted(name, half):
        if not name.endswith(("attn_q.weight.lora_b", "attn_k.weight.lora_b")):
            return half
        return half.view(-1, 32, 2, 3).transpose(1, 2).reshape(half.shape)

    ids = torch.tensor([load_tokenizer(path).encode(TEXT)])
    assert_gradients_match_peft(ours, dense, ids, unpermuted)


def test_it_answers_and_remembers(packed):
    chat = Chat(packed("Q8_0"), new_tokens=20)
    assert "Paris" in chat.reply("What is the capital of France?")
    assert "Rome" in chat.reply("And of Italy?")
