import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nawah_lib.onebit import Chat, convert_model, create_adapter, load_model, load_tokenizer
from nawah_lib.onebit.template import Turn
from tests.onebit.oracles import CHATML, llama, read_tensors


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_block_matrices_have_the_bytes_of_llama_cpps_quantiser(kind, converted, tmp_path):
    llama("llama-quantize", "--pure", converted("llama", "F16"), tmp_path / "theirs.gguf", kind)
    theirs = read_tensors(tmp_path / "theirs.gguf")
    ours = {k: v for k, v in read_tensors(converted("llama", kind)).items() if k.startswith("blk")}
    assert sum(stored.name == kind for _, stored in ours.values()) == 14
    for name, (data, _) in ours.items():
        assert np.array_equal(data, theirs[name][0]), name


@pytest.mark.parametrize(("name", "pairs"), [("llama", 14), ("qwen3", 2)])
def test_one_bit_goes_where_it_fits_and_all_keeps_its_meaning(name, pairs, converted, tmp_path):
    kinds = {k: v[1].name for k, v in read_tensors(converted(name, "Q1_0")).items()}
    assert {k for k in kinds if kinds[k] == "Q1_0"} == {f"blk.{i}.ffn_down.weight" for i in (0, 1)}
    assert kinds["token_embd.weight"] == kinds["blk.0.ffn_up.weight"] == "Q8_0"
    assert len(create_adapter(converted(name, "Q1_0"), tmp_path / "a.gguf").pairs) == pairs


def test_a_safetensors_model_is_answered_with_a_command_that_works(
    originals, nawah, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(originals("qwen2"), tmp_path / "my model")
    advice = [nawah("chat", model, status=1) for model in (folder, folder / "model.safetensors")]
    (command,) = {text.split("`")[1] for text in advice}
    assert "Q8_0" in nawah(*shlex.split(command)[1:])
    nawah("adapter", "my model.gguf", "a.gguf", "all")
    assert "--force" in nawah(*shlex.split(command)[1:], status=1)


def setting(**values):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | values))

    return change


def weight(name, change):
    def apply(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors[name] = change(tensors["model.layers.0.mlp.up_proj.weight"]).clone()
        save_file(tensors, folder / "model.safetensors")

    return apply


@pytest.mark.parametrize("differs", [True, False])
def test_a_stored_head_is_tied_only_if_transformers_ties_it(differs, originals, tmp_path):
    folder = shutil.copytree(originals("qwen3"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(int(differs), 0)
    save_file(tensors, folder / "model.safetensors")
    file, ids = convert_model(folder, tmp_path / "m.gguf", "F16"), torch.arange(6)[None]
    assert ("output.weight" in file.tensors) == differs
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(load_model(file.path)(ids).logits, expected, atol=1e-4, rtol=0)


def test_the_end_tokens_of_generation_config_end_replies_and_answers(originals, tmp_path):
    folder, turns = shutil.copytree(originals("qwen2"), tmp_path / "m"), [Turn("user", "Two?")]
    (folder / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", "<s>"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Two?"}], add_generation_prompt=True, return_tensors="pt"
    )
    new = original.generate(**prompt, max_new_tokens=5)[0, -5:].tolist()
    ends = [0, 1, new[-1], tokenizer.convert_tokens_to_ids("<s>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    path = convert_model(folder, tmp_path / "m.gguf", "F16").path
    chat = Chat(path, new_tokens=20, precision="fp32")
    passes = []
    chat.model.register_forward_hook(lambda *_: passes.append(1))
    chat.reply("Two?")
    assert len(passes) == new.index(new[-1]) + 1
    ((ids, _),) = load_tokenizer(path).encode_chat([*turns, Turn("assistant", "2")])
    assert tokenizer.decode(ids[-2:]) == "2<s>"


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "attention_factor": 2.0}
BAD_MODELS = {
    "architecture": (setting(model_type="gpt2"), "model_type is 'gpt2'"),
    "activation": (setting(hidden_act="gelu"), "hidden_act"),
    "window": (setting(use_sliding_window=True, sliding_window=8), "sliding_window"),
    "rope": (setting(rope_parameters=YARN), "rope_parameters"),
    "shape": (setting(intermediate_size=128), "mlp.down_proj.weight"),
    "unknown tensor": (weight("score.weight", lambda w: w), "score.weight"),
    "too large": (weight("model.layers.0.mlp.up_proj.weight", lambda w: w * 1e7), "BF16"),
    "truncated": (
        lambda folder: (folder / "model.safetensors").write_bytes(b"abc"),
        "cannot be read",
    ),
}


@pytest.mark.parametrize("case", BAD_MODELS)
def test_what_would_convert_to_another_model_is_refused(case, originals, nawah, tmp_path):
    spoil, cause = BAD_MODELS[case]
    spoil(folder := shutil.copytree(originals("qwen2"), tmp_path / "model"))
    printed = nawah("convert", folder, "-o", tmp_path / "out.gguf", "--type", "f16", status=1)
    assert str(folder) in printed and cause in printed
    assert list(tmp_path.glob("[!.]*")) == [folder]


@pytest.mark.parametrize("target", [".", "model.safetensors", "config.json"])
def test_force_never_replaces_the_source_or_a_folder(target, originals, nawah, tmp_path):
    folder = shutil.copytree(originals("qwen2"), tmp_path / "model")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert str(folder) in nawah("convert", folder, "-o", folder / target, "--force", status=1)
    assert {path: path.read_bytes() for path in folder.glob("[!.]*")} == before


def test_force_replaces_our_model_sets_another_aside_and_spares_an_adapter(
    originals, models, adapters, nawah, tmp_path
):
    shutil.copy(models["qwen3"], path := tmp_path / "model.gguf")
    for kind in ("F16", "Q8_0"):
        nawah("convert", originals("qwen2"), "-o", path, "--type", kind, "--force")
    kept = [one.read_bytes() for one in tmp_path.glob("set-aside/*")]
    assert kept == [models["qwen3"].read_bytes()]
    assert str(originals("qwen2").parent).encode() not in path.read_bytes()
    shutil.copy(adapters["qwen3"], path)
    assert str(path) in nawah("convert", originals("qwen2"), "-o", path, "--force", status=1)
    assert path.read_bytes() == adapters["qwen3"].read_bytes()
