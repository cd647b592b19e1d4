import re
import struct

import numpy as np
import pytest
import torch

from nawah_lib.cli import main
from nawah_lib.onebit import audit, create_adapter, load_model, load_tokenizer, probe, q1
from nawah_lib.onebit.container import open_gguf
from nawah_lib.onebit.layers import packed_layers
from tests.onebit.oracles import expand_q1, read_tensors, rewrite

SSM, ATTENTION = "blk.0.ssm_alpha.weight", "blk.11.attn_k.weight"
CALLBACK = "CALLBACK_INDEX CALLBACK_MAX CALLBACK_LOSS "
KEYS = f"""PROBE_MODE PROBE_SCOPE TARGET_TENSOR MODEL_ARCHITECTURE MODEL_BLOCK_COUNT
TARGET_BASE_TYPE ADAPTER_PARAMETER_COUNT ADAPTER_A_PARAM ADAPTER_B_PARAM ADAPTER_A_BUFFER
ADAPTER_B_BUFFER CONTEXT_REQUESTED CONTEXT_ACTUAL CONTEXT_BATCH CONTEXT_UBATCH
TRAINABLE_MODEL_PARAMETER_COUNT DATASET_SEQUENCE_LENGTH DATASET_SEQUENCE_COUNT DATASET_SHARD_COUNT
OPTIMIZER_EXPECTED_CALLBACK_COUNT PROBE_BACKWARD_BEGIN {2 * CALLBACK} PROBE_BACKWARD_RETURNED
LOSS_CROSS_ENTROPY CALLBACK_COUNT CALLBACK_EXPECTED_COUNT LORA_A_MAX_CHANGE LORA_B_MAX_CHANGE
BASE_CHANGED_BYTES CHECK_CROSS_ENTROPY_FORWARD CHECK_COMPLETE_MODEL_BACKWARD
CHECK_TARGET_LORA_A_BACKWARD CHECK_TARGET_LORA_B_BACKWARD CHECK_BASE_MODEL_PARAMS_ZERO
CHECK_PACKED_Q1_BASE_FROZEN PERSISTENT_EXPANDED_WEIGHT_BYTES CHECK_COMPLETE_MODE_BLOCK_BACKWARD
FINAL_STATUS"""


@pytest.fixture
def nawah(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return status, [tuple(line.split("=", 1)) for line in out.splitlines()], err

    return run


@pytest.mark.parametrize(("mode", "target"), [("SSM", SSM), ("ATTENTION", ATTENTION)])
def test_a_fresh_adapter_passes_with_every_key_in_order(mode, target, models, nawah, tmp_path):
    model, adapter = models["deep"], tmp_path / "fresh.gguf"
    assert nawah("adapter", model, adapter, SSM, ATTENTION)[0] == 0
    before = model.read_bytes(), adapter.read_bytes()
    status, lines, err = nawah("probe", model, adapter, mode, target)
    assert (status, err) == (0, "")
    assert [key for key, _ in lines] == KEYS.replace("_MODE_", f"_{mode}_").split()
    values = dict(lines)
    assert {value for key, value in lines if key.startswith(("CHECK", "FINAL"))} == {"PASS"}
    assert (values["CONTEXT_REQUESTED"], values["CONTEXT_ACTUAL"]) == ("8", "16")
    assert (values["MODEL_BLOCK_COUNT"], values["ADAPTER_PARAMETER_COUNT"]) == ("64", "2")
    assert re.fullmatch(r"\d+\.\d{12}", values["LOSS_CROSS_ENTROPY"])
    assert 1e-12 < float(values["LORA_A_MAX_CHANGE"]) < 1e-4  # A had one step, and B two.
    assert 1e-4 < float(values["LORA_B_MAX_CHANGE"]) < 2.1e-4
    assert (model.read_bytes(), adapter.read_bytes()) == before


@pytest.mark.parametrize(
    ("name", "mode", "target"),
    [("qwen35", "SSM", SSM), ("qwen3", "ATTENTION", "blk.1.attn_k.weight")],
)
def test_micro_batches_predict_one_padded_sequence_with_all_pairs_applied(
    name, mode, target, models, adapters
):
    text, words = "One bit, then the rest of it", load_tokenizer(models[name])
    report = probe.run_probe(
        models[name], adapters[name], mode, target, text=text, context=24, any_model=True
    )
    assert 8 < len(words.encode(text)) < 24
    ids = torch.tensor((words.encode(text) + [words.eos] * 25)[:25])
    logits = load_model(models[name], adapters[name])(ids[None, :-1]).logits[0]
    expected = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").view(3, 8)
    losses = [float(value) for key, value in report.lines if key == "CALLBACK_LOSS"]
    assert losses[0] == pytest.approx(expected[0].mean().item(), abs=1e-5)
    assert losses[1:] == pytest.approx(expected[1:].mean(1).tolist(), abs=2e-3)  # A step later
    assert float(dict(report.lines)["LOSS_CROSS_ENTROPY"]) == pytest.approx(np.mean(losses))
    assert min(report.gradient_norms) > 0


@pytest.fixture
def sabotaged(models, adapters, nawah, monkeypatch, tmp_path):
    """Run the probe on a copy of the model, with a fault put in after loading."""

    def run(sabotage):
        path, build = tmp_path / "copy.gguf", probe.build_model
        path.write_bytes(models["qwen35"].read_bytes())

        def build_and_break(*arguments):
            sabotage(model := build(*arguments), path)
            return model

        monkeypatch.setattr(probe, "build_model", build_and_break)
        status, lines, err = nawah("probe", path, adapters["qwen35"], "SSM", SSM, "--any-model")
        assert status == 1 and err.startswith("FINAL_STATUS=FAIL\nERROR=")
        assert "FINAL_STATUS" not in dict(lines)
        failed = {key.removeprefix("CHECK_") for key, value in lines if value == "FAIL"}
        return dict(lines), failed, err

    return run


def test_a_trainable_base_tensor_fails(sabotaged):
    values, failed, err = sabotaged(lambda model, _: model.model.norm.weight.requires_grad_())
    assert values["TRAINABLE_MODEL_PARAMETER_COUNT"] == "1"
    assert failed == {"BASE_MODEL_PARAMS_ZERO", "PACKED_Q1_BASE_FROZEN"}
    assert "model.norm.weight" in err


@pytest.mark.parametrize("count", [1, 5])
def test_a_changed_byte_fails_and_is_counted(sabotaged, count):
    def change_the_file_midway(model, path):
        rows = open_gguf(path).tensors["blk.2.ffn_up.weight"].rows.tobytes()
        place = path.read_bytes().index(rows) + 2

        def flip(*_):
            with path.open("r+b") as file:
                file.seek(place)
                file.write(bytes(byte ^ 1 for byte in rows[2 : 2 + count]))

        model.lm_head.register_forward_hook(flip)

    values, failed, err = sabotaged(change_the_file_midway)
    assert (values["BASE_CHANGED_BYTES"], failed) == (str(count), {"PACKED_Q1_BASE_FROZEN"})
    assert "blk.2.ffn_up.weight" in err


def test_checksums_count_bytes_and_never_miss_a_change():
    data = torch.zeros(2**22 + 5000, dtype=torch.uint8)
    before = audit.checksum(data)
    for places, expected in [([], 0), ([0, 4096], 1), ([2**22, -1], 2)]:  # 0 and 4096 cancel.
        data[places] = 7
        assert audit.changed_bytes(before, data) == expected


def test_running_out_of_memory_fails_with_advice(sabotaged):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    err = sabotaged(lambda model, _: model.lm_head.register_forward_hook(fail))[2]
    assert "Out of memory" in err and "context" in err


ALL_BACKWARD = {"TARGET_LORA_A_BACKWARD", "TARGET_LORA_B_BACKWARD", "COMPLETE_SSM_BLOCK_BACKWARD"}


@pytest.mark.parametrize(
    ("place", "also"),
    [
        ("model.layers.2", ALL_BACKWARD),
        ("lm_head", ALL_BACKWARD),
        ("model.layers.3.self_attn.k_proj", set()),  # The residual stream goes round this one.
        ("model.layers.0.mlp", {"COMPLETE_SSM_BLOCK_BACKWARD"}),
    ],
)
def test_a_detached_graph_fails(sabotaged, place, also):
    def detach(model, _):
        model.get_submodule(place).register_forward_hook(lambda _, __, out: out.detach())

    assert sabotaged(detach)[1] == {"COMPLETE_MODEL_BACKWARD", *also}


def test_a_loss_that_is_not_finite_fails(sabotaged):
    def overflow(model, _):
        model.lm_head.register_forward_hook(lambda _, __, out: out * torch.inf)

    assert "CROSS_ENTROPY_FORWARD" in sabotaged(overflow)[1]


@pytest.mark.parametrize("where", ["layer", "merged", "array", "graph"])
def test_a_cached_expansion_fails_and_is_measured(sabotaged, where):
    def keep(model, _):
        layer = packed_layers(model)["blk.1.ffn_up.weight"]
        if where == "layer":
            layer.dense = q1.expand(layer.packed)
        elif where == "merged":
            layer.dense = [q1.expand(layer.packed) + (layer.lora_b @ layer.lora_a).detach()]
        elif where == "array":
            model.cache = {"up": expand_q1(layer.packed.numpy())}
        else:
            layer.forward = lambda inputs: inputs @ q1.expand(layer.packed).T

    values, failed, err = sabotaged(keep)
    assert (values["PERSISTENT_EXPANDED_WEIGHT_BYTES"], failed) == (str(256 * 256 * 4), set())
    assert "expanded weights were kept" in err


def test_a_target_of_another_type_needs_any_model(models, nawah, tmp_path):
    model, adapter = tmp_path / "dense.gguf", tmp_path / "a.gguf"
    tensor(SSM, lambda d, _: expand_q1(d))(models["deep"], model)
    assert nawah("adapter", model, adapter, SSM)[0] == 0
    status, _, err = nawah("probe", model, adapter, "SSM", SSM)
    assert status == 1 and "not Q1_0" in err and "--any-model" in err


def test_the_checks_hold_for_other_types(converted, tmp_path):
    model, target = converted("llama", "Q4_0"), "blk.1.attn_k.weight"
    create_adapter(model, tmp_path / "a.gguf", target, rank=16)
    lines = dict(
        probe.run_probe(model, tmp_path / "a.gguf", "ATTENTION", target, any_model=True).lines
    )
    assert (lines["TARGET_BASE_TYPE"], lines["PERSISTENT_EXPANDED_WEIGHT_BYTES"]) == ("Q4_0", "0")


def truncated(size):
    return lambda source, target: target.write_bytes(source.read_bytes()[:size])


def patched(old, new):
    return lambda source, target: target.write_bytes(source.read_bytes().replace(old, new, 1))


def header(values):
    return lambda source, target: rewrite(source, target, values)


def tensor(name, change):
    def apply(source, target):
        data, kind = read_tensors(source).get(name, (None, None))
        rewrite(source, target, tensors={name: change(data, kind)})

    return apply


def nan_scale(data, kind):
    data[-1, -18:-16] = 0x00, 0x7E
    return data, kind


def type_entry(number):
    return patched(*(b"output.weight" + struct.pack("<IQQI", 2, 256, 400, n) for n in (41, number)))


def endless_array(source, target):
    old = b"tokenizer.ggml.tokens" + struct.pack("<IIQ", 9, 8, 400)
    patched(old, old[:-8] + struct.pack("<Q", 2**62))(source, target)


ALIGNMENT = b"general.file_type\4\0\0\0\x28", b"general.alignment\4\0\0\0\0"
A, B = f"{SSM}.lora_a", f"{SSM}.lora_b"
BAD_FILES = {
    "absent": ("model", lambda source, target: None, "cannot be read"),
    "empty": ("model", truncated(0), "not a GGUF"),
    "no GGUF": ("model", patched(b"GGUF", b"<htm"), "not a GGUF"),
    "truncated header": ("model", truncated(700), "truncated"),
    "truncated data": ("model", truncated(-40), "truncated"),
    "endless array": ("model", endless_array, "truncated"),
    "no alignment": ("model", patched(*ALIGNMENT), "damaged"),
    "newer GGUF": ("model", patched(b"GGUF\x03", b"GGUF\x09"), "version 2 or 3"),
    "architecture": ("model", header({"general.architecture": "gemma3"}), "'gemma3'"),
    "overlap": ("model", type_entry(8), "damaged"),
    "rotated": ("model", header({"prism.hadamard.block_size": 1024}), "prism.hadamard.version"),
    "experts": ("model", header({"qwen35.expert_count": 8}), "expert_count = 8"),
    "unknown key": ("model", header({"qwen35.logit_scale": 0.5}), "logit_scale = 0.5"),
    "yarn": ("model", header({"qwen35.rope.scaling.attn_factor": 1.2}), "attn_factor"),
    "value heads": ("model", header({"qwen35.attention.value_length": 32}), "value_length"),
    "unknown type": ("model", type_entry(99), "unknown tensor type, 99"),
    "lost key": ("model", header({"qwen35.ssm.state_size": None}), "ssm.state_size"),
    "text for a number": ("model", header({"qwen35.context_length": "long"}), "context_length"),
    "endless blocks": ("model", header({"qwen35.block_count": 2**31}), "2147483648 blocks"),
    "no EOS": ("model", header({"tokenizer.ggml.eos_token_id": None}), "eos_token_id"),
    "pre-tokenizer": ("model", header({"tokenizer.ggml.pre": "new"}), "tokenizer.ggml.pre"),
    "split": ("model", header({"split.count": 2}), "split model"),
    "lost tensor": ("model", tensor("blk.1.ssm_a", lambda *_: None), "blk.1.ssm_a is missing"),
    "unknown tensor": (
        "model",
        tensor("blk.3.attn_q.bias", lambda *_: np.ones(512, "f4")),
        "no place",
    ),
    "shape": ("model", tensor("blk.1.attn_norm.weight", lambda d, _: d[1:]), "(255,)"),
    "NaN norm": ("model", tensor("output_norm.weight", lambda d, _: d * np.nan), "NaN"),
    "NaN scale": ("model", tensor("token_embd.weight", nan_scale), "token_embd.weight holds a NaN"),
    "truncated adapter": ("adapter", truncated(-40), "truncated"),
    "no adapter": ("adapter", header({"general.type": "model"}), "not a LoRA adapter"),
    "foreign adapter": ("adapter", header({"general.architecture": "qwen3"}), "architecture"),
    "newer adapter": ("adapter", header({"nawah.format_version": 2}), "Upgrade Nawah"),
    "no alpha": ("adapter", header({"adapter.lora.alpha": None}), "alpha"),
    "activated": ("adapter", header({"adapter.alora.invocation_tokens": [1]}), "alora"),
    "half a pair": ("adapter", tensor(B, lambda *_: None), f"{B} is missing"),
    "no pair": ("adapter", lambda s, t: rewrite(s, t, None, {A: None, B: None}), "no pair for"),
    "wrong shape": ("adapter", tensor(A, lambda d, _: d.T.copy()), "wrong shape"),
    "two ranks": ("adapter", tensor(A, lambda d, _: d[:2]), "wrong shape"),
    "NaN pair": ("adapter", tensor(B, lambda d, _: d * np.nan), f"{B} holds a NaN"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_fails_with_its_name_and_the_cause(case, models, adapters, nawah, tmp_path):
    which, spoil, cause = BAD_FILES[case]
    files = {"model": models["qwen35"], "adapter": adapters["qwen35"]}
    spoil(files[which], tmp_path / "bad.gguf")
    files[which] = tmp_path / "bad.gguf"
    status, lines, err = nawah("probe", *files.values(), "SSM", SSM, "--any-model")
    assert (status, lines) == (1, [])
    final, error = err.splitlines()
    assert final == "FINAL_STATUS=FAIL"
    assert error.startswith(f"ERROR={tmp_path / 'bad.gguf'}") and cause in error.partition(": ")[2]


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("qwen35", ["SSM", SSM], "with 4 blocks"),
        ("qwen3", ["ATTENTION", "blk.1.attn_k.weight"], "--any-model"),
        ("deep", ["SSM", ATTENTION], "does not fit"),
        ("deep", ["ATTENTION", SSM], "does not fit"),
        ("deep", ["SSM", "blk.1.ssm_out.weight"], "does not fit"),
        ("deep", ["SSM", "blk.0.ffn_up.weight", "--any-model"], "does not fit"),
        ("deep", ["MLP", SSM], "SSM or ATTENTION"),
        ("deep", ["SSM", "blk.0.ssm_alfa.weight"], f"such as {SSM}"),
        ("deep", ["SSM", "blk.0.ssm_norm.weight"], "no matrix"),
        ("deep", ["SSM", SSM, "--context", "12"], "multiple of 8"),
        ("deep", ["SSM", SSM, "--context", "0"], "multiple of 8"),
        ("deep", ["SSM", SSM, "--context", "80000000"], "at most 4096"),
        ("qwen35", ["SSM", SSM, "--any-model", "--text", ""], "text is empty"),
        ("qwen35", ["SSM", SSM, "--any-model", "--text", "caf\udce9"], "not valid Unicode"),
    ],
)
def test_a_bad_request_fails_with_the_cause(name, arguments, cause, models, adapters, nawah):
    status, lines, err = nawah("probe", models[name], adapters["qwen35"], *arguments)
    assert (status, lines) == (1, [])
    assert err.startswith("FINAL_STATUS=FAIL\nERROR=") and cause in err


def test_a_model_and_its_adapter_in_the_wrong_order_are_told_apart(models, nawah, tmp_path):
    create_adapter(models["deep"], tmp_path / "a.gguf", SSM)
    assert (
        "an adapter, not a model"
        in nawah("probe", tmp_path / "a.gguf", models["deep"], "SSM", SSM)[2]
    )
