"""The golden files, llama.cpp and PEFT each agree with the packed model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from nawah_lib.onebit import (
    create_adapter,
    load_model,
    load_tokenizer,
    lora_parameters,
    q1,
    standin,
)
from nawah_lib.onebit.container import open_gguf
from nawah_lib.onebit.probe import run_probe
from nawah_lib.onebit.template import Turn
from nawah_lib.stages.lora_probe.settings import FinetuneSettings
from nawah_lib.stages.lora_probe.stage import run_finetune
from tests.onebit.oracles import (
    TEXT,
    assert_gradients_match_peft,
    assert_relatively_close,
    expanded_copy,
    last_logits,
    llama,
    llama_ids,
    llama_logits,
    read_tensors,
    rewrite,
    with_random_b,
)

BOTH = pytest.mark.parametrize("name", ["qwen35", "qwen3"])


def test_ids_logits_loss_and_gradients_match_the_golden_files(shared):
    folder, text = shared / "golden" / "q1", "One bit, then the rest"
    path, adapter = folder / "model.gguf", folder / "adapter.gguf"
    golden = load_file(folder / "expected.safetensors")
    ids, logits = last_logits(path, text=text)
    assert ids == golden["token_ids"].tolist()
    np.testing.assert_allclose(logits, golden["logits_base"], atol=1e-4)
    model, ids = load_model(path, adapter), torch.tensor(ids)
    logits = model(ids[None]).logits[0]
    torch.testing.assert_close(logits[-1], golden["logits_adapter"], atol=1e-4, rtol=0)
    torch.nn.functional.cross_entropy(logits[:8], ids[1:9]).backward()
    assert len(lora_parameters(model)) == 8
    for name, parameter in lora_parameters(model).items():
        assert_relatively_close(parameter.grad, golden[f"grad.{name}"])
    report = dict(run_probe(path, adapter, "SSM", "blk.0.ssm_alpha.weight", text=text).lines)
    assert float(report["CALLBACK_LOSS"]) == pytest.approx(golden["loss_first_8"].item(), abs=1e-4)


@BOTH
def test_llama_cpp_gives_our_ids_and_logits_with_and_without_a_trained_adapter(
    name, models, tmp_path
):
    model, dense = models[name], tmp_path / "dense.gguf"
    llama("llama-quantize", "--allow-requantize", model, dense, "F32")
    settings = FinetuneSettings(
        run_dir=tmp_path,
        model=model,
        targets="*" if name == "qwen35" else "all",
        rank=3,
        alpha=5,
        steps=3,
        seq_len=16,
        learning_rate=3e-2,
        holdout_tokens=0,
        max_tokens=500,
        new_tokens=0,
    )
    trained, seen = run_finetune(settings).folder / "adapter.gguf", []
    for adapter in (None, trained):
        ids, logits = last_logits(model, adapter)
        their_ids, theirs = llama_logits(dense, tmp_path, adapter)
        assert ids == their_ids
        np.testing.assert_allclose(logits, theirs, atol=2e-4)
        # On the packed file llama.cpp rounds its activations to 8 bits.
        np.testing.assert_allclose(logits, llama_logits(model, tmp_path, adapter)[1], atol=0.1)
        seen.append(logits)
    assert np.abs(seen[0] - seen[1]).max() > 0.4


def test_llama_cpp_opens_the_64_block_stand_in(models, tmp_path):
    ids, logits = last_logits(models["deep"])
    their_ids, theirs = llama_logits(models["deep"], tmp_path)
    assert ids == their_ids
    np.testing.assert_allclose(logits, theirs, atol=0.1)


@pytest.mark.parametrize(
    ("name", "scaling"), [("qwen3", "yarn"), ("qwen3", "linear"), ("qwen35", "yarn")]
)
def test_rope_scaling_and_the_rule_on_bos_are_llama_cpps(name, scaling, models, tmp_path):
    header = {
        f"{name}.rope.scaling.type": scaling,
        f"{name}.rope.scaling.factor": 4.0,
        f"{name}.rope.scaling.original_context_length": 1024,
        "tokenizer.ggml.add_bos_token": True,
    }
    model = rewrite(models[name], tmp_path / "scaled.gguf", header)
    text = "It's  WE'LL\n\n\t12345 <|endoftext|> e\u0301 عَرَبِيّ 🙂  "
    ids, logits = last_logits(model, text=text)
    dense = expanded_copy(model, tmp_path / "dense.gguf")
    their_ids, theirs = llama_logits(dense, tmp_path, text=text)
    assert ids == their_ids
    assert ids.count(399) == 1 and ids[0] == 399
    np.testing.assert_allclose(logits, theirs, atol=2e-4)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory, shapes, merges):
    def draw(random, size, spread):
        weights = random.standard_normal(size, np.float32) * np.float32(spread)
        weights[0, :2] = 0.0, -0.0
        return weights

    path = tmp_path_factory.mktemp("unpacked") / "unpacked.gguf"
    standin.write_random_model(path, replace(shapes["qwen35"], ffn=512), merges, 1, draw, Type.F32)
    return path


def test_llama_cpps_quantiser_gives_our_bytes(unpacked, tmp_path):
    llama("llama-quantize", "--pure", unpacked, tmp_path / "packed.gguf", "Q1_0")
    dense, theirs = read_tensors(unpacked), read_tensors(tmp_path / "packed.gguf")
    packed = {name: data for name, (data, kind) in theirs.items() if kind == Type.Q1_0}
    assert len(packed) == 33
    for name, data in packed.items():
        assert np.array_equal(q1.quantise(dense[name][0]), data), name


def test_a_file_that_mixes_tensor_types_gives_llama_cpps_logits(unpacked, tmp_path):
    kinds = {
        **{"attn_qkv": "q2_k", "attn_gate": "q3_k", "ffn_gate": "q4_k", "ffn_down": "q5_k"},
        **{"attn_output": "q8_0", "attn_k": "f16", "attn_v": "bf16", "ssm_out": "q5_0"},
    }
    options = [part for leaf, kind in kinds.items() for part in ("--tensor-type", f"{leaf}={kind}")]
    options += ["--token-embedding-type", "q4_k", "--output-tensor-type", "q6_k"]
    mixed, dense = tmp_path / "mixed.gguf", tmp_path / "dense.gguf"
    llama("llama-quantize", *options, unpacked, mixed, "Q1_0")
    llama("llama-quantize", "--allow-requantize", mixed, dense, "F32")
    present = {tensor.kind.name.lower() for tensor in open_gguf(mixed).tensors.values()}
    assert present == {*kinds.values(), "q6_k", "q1_0", "f32"}
    np.testing.assert_allclose(last_logits(mixed)[1], llama_logits(dense, tmp_path)[1], atol=2e-4)


def in_transformers_order(name, tensor):
    """Reorder a half of a pair as transformers' own GGUF loader reorders the matrix."""
    from transformers.integrations.gguf.gguf_conversion_mapping import TiledToGroupedRows

    values, heads = (TiledToGroupedRows(2, 3, size).permutation for size in (64, 1))
    if name.endswith("ssm_out.weight.lora_a"):
        return tensor[:, values]
    rows = {"attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
    rows["attn_qkv"] = torch.cat([torch.arange(256), 256 + values])
    kind = name.split(".")[-3]
    return tensor[rows[kind]] if kind in rows and name.endswith("lora_b") else tensor


@BOTH
def test_gradients_match_peft_on_the_expanded_model(name, models, adapters, tmp_path):
    import transformers

    looked_up = dict.fromkeys(["token_embd.weight.lora_a", "token_embd.weight.lora_b"])
    ours = load_model(models[name], rewrite(adapters[name], tmp_path / "a.gguf", None, looked_up))
    expanded_copy(models[name], tmp_path / "dense.gguf")
    dense = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="dense.gguf", dtype=torch.float32, head_dim=ours.config.head_dim
    )
    ids = torch.randint(400, (2, 70), generator=torch.Generator().manual_seed(0))
    assert_gradients_match_peft(ours, dense, ids, in_transformers_order)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_a_converted_model_is_the_same_here_in_transformers_and_in_llama_cpp(
    name, originals, converted, tmp_path
):
    import transformers

    model, text = converted(name, "F16"), TEXT * 2
    ids, logits = last_logits(model, text=text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(originals(name))
    assert ids == tokenizer(text).input_ids
    original = transformers.AutoModelForCausalLM.from_pretrained(originals(name))
    np.testing.assert_allclose(logits, original(torch.tensor([ids])).logits[0, -1].data, atol=1e-4)
    create_adapter(model, tmp_path / "fresh.gguf", rank=3, alpha=5)
    adapter = with_random_b(tmp_path / "fresh.gguf", tmp_path / "a.gguf")
    unscaled = rewrite(adapter, tmp_path / "b.gguf", {"adapter.lora.alpha": 0.0})
    dense, seen = expanded_copy(model, tmp_path / "dense.gguf"), []
    for pairs in (None, adapter, unscaled):
        their_ids, theirs = llama_logits(dense, tmp_path, pairs, text)
        assert ids == their_ids
        np.testing.assert_allclose(last_logits(model, pairs, text)[1], theirs, atol=2e-4)
        assert all(np.abs(theirs - other).max() > 0.01 for other in seen)
        seen.append(theirs)


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_ids_are_llama_cpps(prefix, converted, tmp_path):
    pieces = ["▁", *"abehnrst[]/", "▁t", "he", "▁the", "▁▁", "re", "st", "▁re", "▁rest", "و", "▁و"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokens += [f"<unused{index}>" for index in range(400 - len(tokens))]
    kinds = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    header = {
        **{"model": "llama", "pre": "default", "merges": None, "add_bos_token": None},
        **{"tokens": tokens, "token_type": kinds + [5] * (400 - len(kinds))},
        **{"scores": [-float(index) for index in range(400)], "add_space_prefix": prefix},
        **{"bos_token_id": 1, "eos_token_id": 2},
    }
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[ {{ m.content }} /]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    header = {f"tokenizer.ggml.{key}": value for key, value in header.items()}
    header["tokenizer.chat_template"] = template
    model = rewrite(converted("llama", "F16"), tmp_path / "spm.gguf", header)
    words = load_tokenizer(model)
    for text in (TEXT, "  the rest\n the  end "):
        assert words.encode(text) == llama_ids(model, text)
    ((ids, _),) = words.encode_chat([Turn("user", "the"), Turn("assistant", "rest")] * 2)
    assert ids == llama_ids(model, "[ the /] rest</s>" * 2)


def test_the_split_patterns_are_those_that_transformers_knows():
    from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping

    from nawah_lib.onebit.bpe import _patterns

    if not (theirs := getattr(mapping, "GGUF_PRE_TOKENIZER_SPLITS", None)):
        pytest.skip("this version of transformers has no such table")
    assert _patterns().items() <= theirs.items()
