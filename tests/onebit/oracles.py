"""Independent ways to read, change and run GGUF files: NumPy, gguf's own classes and llama.cpp."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from nawah_lib.onebit import Ternary, load_model, load_tokenizer, lora_parameters

TEXT = "One bit, then the rest: بِتٌّ واحد يكفي 2024!"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PEFT_NAMES = {
    **{"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"},
    **{"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"},
    **{"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_out": "out_proj"},
    **{"ssm_alpha": "in_proj_a", "ssm_beta": "in_proj_b", "output": "lm_head"},
}
_LLAMA3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_CONFIGS = {
    "llama": {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"rope_parameters": _YARN | {"original_max_position_embeddings": 128}},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
}


def save_random_model(folder, name, merges):
    """Save transformers' own model and tokenizer, with weights that float16 holds."""
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # No merge gives " rest", so only Llama 3's rule on whole words finds it.
    tokens = dict.fromkeys([*sorted(to_bytes.alphabet()), *map("".join, merges), "Ġrest"])
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=name == "llama"))
    digits = r"|\p{N}{1,3}|" if name == "llama" else r"|\p{N}|"  # Llama 3's differs only there.
    pattern = Regex(PRETOKENIZE_REGEX.replace(r"|\p{N}|", digits))
    split = pre_tokenizers.Split(pattern, "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"])
    if name == "llama":
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|endoftext|>",
        chat_template="{{ bos_token }}" * (name == "llama") + CHATML,
    ).save_pretrained(folder)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 400}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes, **_CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        parameter.data = (0.1 * torch.randn_like(parameter) + ("norm" in key)).half().float()
    model.save_pretrained(folder, max_shard_size="300KB" if name == "llama" else "1GB")
    return folder


def assert_gradients_match_peft(ours, dense, ids, reorder, rank=3, alpha=5):
    """`reorder(name, tensor)` puts a half of a pair into transformers' order."""
    import peft

    halves = lora_parameters(ours)
    targets = list({PEFT_NAMES[key.split(".")[-3]] for key in halves})
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    theirs, twins = peft.get_peft_model(dense, config), {}
    for key, parameter in halves.items():
        *block, kind, _, half = key.split(".")
        where = f"layers.{block[1]}." if block else ""
        ending = f"{PEFT_NAMES[kind]}.lora_{half[-1].upper()}.default.weight"
        (twins[key],) = [
            p for n, p in theirs.named_parameters() if where in n and n.endswith(ending)
        ]
        twins[key].data = reorder(key, parameter.detach()).clone()
    losses = [model(input_ids=ids, labels=ids).loss for model in (ours, theirs)]
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=2e-5)
    for key, parameter in halves.items():
        assert_relatively_close(reorder(key, parameter.grad), twins[key].grad)


def assert_relatively_close(ours, theirs):
    assert theirs.abs().max() > 0
    assert (ours - theirs).abs().max() < 1e-3 * theirs.abs().max()


def last_logits(path, adapter=None, text=TEXT):
    ids = load_tokenizer(path).encode(text)
    with torch.no_grad():
        return ids, load_model(path, adapter)(torch.tensor([ids])).logits[0, -1].numpy()


def expand_q1(rows):
    blocks = np.asarray(rows).reshape(-1, 18)
    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) * 2 - 1
    return (scales * signs).reshape(len(rows), -1)


def expand_ternary(rows, kind):
    """Read each weight on its own, as the formats' reference loops do."""
    weights, size = {"Q2_0": (64, 18), "PQ2_0": (128, 34), "PTQ1_0": (128, 28)}[kind.name]
    blocks, codes = np.asarray(rows).reshape(-1, size), []
    for at in range(weights):
        if kind.name != "PTQ1_0":
            codes.append(blocks[:, 2 + at // 4] >> 2 * (at % 4) & 3)
            continue
        skipped, first, width = (0, 0, 16) if at < 80 else (80, 16, 8) if at < 120 else (120, 24, 2)
        digit, byte = divmod(at - skipped, width)
        codes.append(blocks[:, first + byte].astype(int) * 243 // 256 // 3 ** (4 - digit) % 3)
    scales = blocks[:, -2:] if kind.name == "PTQ1_0" else blocks[:, :2]
    levels = np.stack(codes, 1).astype(np.float32) - 1
    return (levels * scales.copy().view("<f2")).reshape(len(rows), -1)


def expand_any(rows, kind):
    if isinstance(kind, Ternary):
        return expand_ternary(rows, kind)
    return expand_q1(rows) if kind == Type.Q1_0 else gguf.dequantize(rows, kind)


def read_tensors(path):
    """Return name -> (data, type)."""
    return {t.name: (np.array(t.data), t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def rewrite(source, target, metadata=None, tensors=None):
    """Copy a file with some values or tensors replaced; None removes one."""
    reader, metadata = gguf.GGUFReader(source), dict(metadata or {})
    name = metadata.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, name)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *metadata):
            writer.add_key_value(key, field.contents(), field.types[0])
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType
            writer.add_key_value(
                key, value, kind.UINT32 if type(value) is int else kind.get_type(value)
            )
    kept = {t.name: (t.data, t.tensor_type) for t in reader.tensors}
    for key, tensor in (kept | (tensors or {})).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def expanded_copy(source, target):
    dense = {name: expand_any(*stored) for name, stored in read_tensors(source).items()}
    return rewrite(source, target, {"general.file_type": 0}, dense)


def with_random_b(source, target):
    """Make an adapter that does something."""
    random = np.random.default_rng(0)
    halves = {
        name: random.normal(0, 0.03, data.shape).astype(np.float32)
        for name, (data, _) in read_tensors(source).items()
        if name.endswith("lora_b")
    }
    return rewrite(source, target, tensors=halves)


def llama(program, *arguments):
    if not (path := shutil.which(program)):
        pytest.skip(f"needs llama.cpp's {program} on PATH")
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_ids(model, text, *options):
    arguments = ["-m", model, "-p", text, "--ids", "--no-escape", "--log-disable", *options]
    return json.loads(llama("llama-tokenize", *arguments))


def llama_logits(model, folder, adapter=None, text=TEXT):
    """Return llama.cpp's token ids, and its logits at the last of them."""
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "-c", 256, "--no-warmup"]
    lora = ["--lora", adapter] if adapter else []
    saving = ["--save-logits", "--logits-output-dir", folder]
    llama("llama-debug", "-m", model, "-p", text, "--no-escape", *exact, *lora, *saving)
    stem = Path(folder) / f"llamacpp-{Path(model).stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", "f4")
