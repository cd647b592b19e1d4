"""Ternary types and Hadamard rotations, against llama.cpp's values in golden/ and dense algebra."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from nawah_lib.onebit import (
    Ternary,
    convert_model,
    create_adapter,
    kernel,
    load_model,
    lora_parameters,
    packed_layers,
    q1,
    run_probe,
)
from nawah_lib.onebit.container import Layout, open_gguf, write_gguf
from nawah_lib.runs.errors import InputError
from tests.onebit.golden.make import CASES, FOLDER, IDS
from tests.onebit.oracles import assert_relatively_close, expand_any, expand_ternary

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
]
EXPECTED = load_file(FOLDER / "expected.safetensors")


@pytest.fixture(autouse=True)
def without_bf16(monkeypatch):
    """`auto` then means the ternary kernel on every CPU."""
    monkeypatch.setattr("nawah_lib.onebit.model.has_bf16", lambda device: device.type == "cuda")


def files(name):
    return FOLDER / f"{name}.gguf", FOLDER / f"{CASES[name][0].architecture}-lora.gguf"


def logits(model):
    return model(torch.tensor([IDS], device=model.device)).logits[0, -3:].cpu()


def copy(name, target: Path, keys=None, repack=None):
    """Copy a golden model with other keys of its rotation, or with its matrices packed anew."""
    file = open_gguf(FOLDER / f"{name}.gguf")
    header = file.metadata | {f"prism.hadamard.{key}": value for key, value in (keys or {}).items()}
    layouts, contents = {}, []
    for key, (kind, shape, rows) in file.tensors.items():
        if repack and kind == Ternary.Q2_0:
            kind, rows = repack(expand_ternary(rows, kind))
        layouts[key] = Layout(kind, shape)
        contents.append(rows)
    write_gguf(target, {k: v for k, v in header.items() if v is not None}, layouts, contents)
    return target


def test_the_quantiser_gives_llama_cpps_bytes():
    theirs = open_gguf(files("plain")[0]).tensors["token_embd.weight"]
    assert theirs.kind == Ternary.Q2_0
    ours = q1.quantise(EXPECTED["unpacked_rows"].numpy(), Ternary.Q2_0)
    assert np.array_equal(ours, theirs.rows[:16])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_logits_are_llama_cpps_with_and_without_an_adapter(name, device, capsys):
    model, adapter = files(name)
    base, tuned, packed = (EXPECTED[f"{name}.{key}"] for key in ("base", "adapter", "packed"))
    assert (base - tuned).abs().max() > 0.3
    for pairs, expected in [(None, base), (adapter, tuned)]:
        for precision, within in {"fp32": 2e-4, "auto": 0.03 if device == "cpu" else 0.5}.items():
            ours = logits(load_model(model, pairs, device=device, precision=precision))
            torch.testing.assert_close(ours, expected, atol=within, rtol=0)
    # On the packed file llama.cpp rounds activations to 8 bits, and is further from itself.
    assert device == "cuda" or (ours - tuned).abs().max() < (packed - tuned).abs().max() / 5
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tied", "grouped"])
def test_gradients_through_rotations_are_those_of_autograd_on_dense_matrices(name, device):
    def gradients(model):
        logits(model).square().sum().backward()
        return [parameter.grad.cpu() for parameter in lora_parameters(model).values()]

    dense = load_model(*files(name))
    for layer in packed_layers(dense).values():
        if layer.name != "token_embd.weight":
            matrix = layer.multiply(torch.eye(layer.shape[1]), False)
            layer.multiply = lambda x, backward, m=matrix: x @ (m.T if backward else m)
    expected = gradients(dense)
    for ours, theirs in zip(
        gradients(load_model(*files(name), device=device)), expected, strict=True
    ):
        assert_relatively_close(ours, theirs)
    if device == "cpu":
        rounded = gradients(load_model(*files(name), precision="auto"))
        assert all(
            0 < (a - b).norm() < 0.01 * b.norm() for a, b in zip(rounded, expected, strict=True)
        )


@pytest.mark.parametrize("kind", [Ternary.Q2_0, Ternary.PQ2_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, 1, 128), (17, 65, 128), (33, 1100, 384), (300, 31, 256), (0, 4, 128)],
)
def test_the_kernel_is_within_its_rounding_of_the_dense_product(tokens, rows, columns, kind):
    random = np.random.default_rng(tokens)
    weights = random.uniform(-1, 1, (rows, columns)) * random.uniform(0.01, 2, (rows, 1))
    weights[0] = 1  # With inputs of one sign, the largest sum that there can be
    packed = q1.quantise(weights, kind)
    dense = torch.from_numpy(expand_ternary(packed, kind)).double()
    for backward, matrix in [(False, dense.T), (True, dense)]:
        sizes = 10 ** random.uniform(-12, 12, (tokens, 1))  # Each token has its own scale.
        values = torch.tensor(random.normal(size=(tokens, len(matrix))) * sizes).float()
        values[:1], values[1:2] = values[:1].abs(), 0
        product = kernel.fused_multiply(values, torch.from_numpy(packed), backward, kind)
        error = (product - values.double() @ matrix).norm(dim=1)
        assert (
            error <= 1e-3 * values.double().norm(dim=1) * matrix.norm() / len(matrix) ** 0.5
        ).all()


def test_a_nan_spoils_only_its_own_token():
    packed, values = q1.quantise(np.ones((3, 64)), Ternary.Q2_0), torch.ones(32, 64)
    values[5, 7], values[20, 0] = torch.nan, torch.inf
    product = kernel.fused_multiply(values, torch.from_numpy(packed), False, Ternary.Q2_0)
    assert (~product.isfinite()).any(1).nonzero().flatten().tolist() == [5, 20]


def test_a_matrix_with_the_code_of_twice_the_scale_is_still_right(tmp_path):
    def doubled(weights):
        rows = q1.quantise(weights, Ternary.Q2_0)
        rows[-1, -1] |= 0xC0 * (len(rows) == 64)
        return Ternary.Q2_0, rows

    path = copy("plain", tmp_path / "a.gguf", repack=doubled)
    model = load_model(path, precision="auto")
    slow = [k for k, one in packed_layers(model.model.layers).items() if not one.uses_tables]
    assert slow == ["blk.0.attn_k.weight", "blk.0.attn_v.weight"]
    torch.testing.assert_close(logits(model), logits(load_model(path)), atol=0.03, rtol=0)


def pack_ptq1(weights):
    """Write base-3 digits as PrismML does: the first is highest, and 256ths are rounded up."""
    blocks = weights.reshape(-1, 128)
    scales = np.abs(blocks).max(1, keepdims=True)
    trits = np.sign(blocks).astype(int) + 1
    parts = []
    for part, width in zip(np.split(trits, [80, 120], 1), (16, 8, 2), strict=True):
        digits = part.reshape(len(part), -1, width)
        number = sum(digits[:, place] * 3 ** (4 - place) for place in range(digits.shape[1]))
        parts.append(-(-number * 256 // 243))
    rows = np.hstack([*parts, scales.astype("<f2").view("u1")]).astype("u1")
    return rows.reshape(len(weights), -1)


@pytest.mark.parametrize("form", ["PQ2_0", "PTQ1_0", "older Q2_0"])
def test_blocks_of_128_give_the_logits_of_their_weights(form, tmp_path):
    def regrouped(weights):
        return expand_any(q1.quantise(weights, Ternary.PQ2_0), Ternary.PQ2_0)

    def repack(weights):
        if form == "PTQ1_0":
            return Ternary.PTQ1_0, pack_ptq1(regrouped(weights))
        return Ternary.PQ2_0, q1.quantise(weights, Ternary.PQ2_0)

    dense = copy("tied", tmp_path / "dense.gguf", repack=lambda w: (Type.F32, regrouped(w)))
    path = copy("tied", tmp_path / "a.gguf", repack=repack)
    if form == "older Q2_0":
        data = path.read_bytes()
        for name, (_, shape, _) in open_gguf(dense).tensors.items():
            entry = name.encode() + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
            data = data.replace(entry + struct.pack("<I", 142), entry + struct.pack("<I", 42))
        assert data != path.read_bytes()
        (path := tmp_path / "older.gguf").write_bytes(data)
    for precision, within in {"fp32": 1e-5, "auto": 0.03}.items():
        ours = logits(load_model(path, precision=precision))
        torch.testing.assert_close(ours, logits(load_model(dense)), atol=within, rtol=0)
    for source in (path, files("plain")[0]):  # Lost bytes must not pass for smaller blocks.
        (tmp_path / "short.gguf").write_bytes(source.read_bytes()[:-64])
        with pytest.raises(InputError, match="truncated"):
            open_gguf(tmp_path / "short.gguf")


@pytest.mark.parametrize(
    ("keys", "blamed"),
    [
        ({"version": 2}, "version"),
        ({"version": None}, "version"),
        ({"tied_output": True}, "tied_output"),
        ({"transform": "paley"}, "transform"),
        ({"axis": "output"}, "axis"),
        ({"block_size": 48}, "block_size"),
        ({"block_size": 128}, "block_size"),
        ({"permutation": [1, 0]}, "permutation"),
        ({"sign_values": [0] * 384}, "sign_values"),
        ({"sign_widths": [64, 128]}, "sign_widths"),
        ({"sign_widths": [64, 320]}, "sign_widths"),
        ({"weight_names": "output.weight"}, "weight_names"),
        ({"weight_names": ["blk.9.ffn_up.weight"]}, "weight_names"),
        ({"weight_names": ["output_norm.weight"]}, "weight_names"),
        ({"inverse_weight_names": ["output.weight"]}, "inverse_weight_names"),
    ],
)
def test_a_rotation_that_is_unknown_or_does_not_fit_is_refused(keys, blamed, tmp_path):
    with pytest.raises(InputError, match=f"a.gguf: its header has prism.hadamard.{blamed} ="):
        load_model(copy("grouped", tmp_path / "a.gguf", keys))


def test_a_rotated_embedding_takes_no_pair_as_in_llama_cpp(tmp_path):
    with pytest.raises(InputError, match="stored rotated"):
        create_adapter(files("grouped")[0], tmp_path / "a.gguf", "token_embd")
    assert create_adapter(files("tiled")[0], tmp_path / "a.gguf", "token_embd").pairs


def test_the_probe_passes_on_a_rotated_ternary_model():
    report = run_probe(*files("grouped"), "SSM", "blk.0.ssm_out.weight", any_model=True)
    assert {("TARGET_BASE_TYPE", "Q2_0"), ("FINAL_STATUS", "PASS")} <= set(report.lines)


@pytest.mark.parametrize("device", DEVICES)
def test_a_rotated_ternary_model_learns_an_answer(device, nawah, tmp_path, monkeypatch):
    (data := tmp_path / "a.jsonl").write_text('{"prompt": "Two?", "answer": "2!"}')
    model, options = files("tied")[0], ["--steps", 30, "--save-steps", 30, "--learning-rate", 0.01]
    nawah("finetune", model, data, "--run-dir", tmp_path, "--device", device, *options)
    monkeypatch.setattr("sys.stdin", io.StringIO("Two?"))
    adapter = tmp_path / "finetune/adapter.gguf"
    assert nawah("chat", model, "--adapter", adapter, "--device", device) == "2!\n"


def test_convert_packs_what_fits_as_q2_0(originals, tmp_path):
    file = convert_model(originals("qwen3"), tmp_path / "a.gguf", "q2_0")
    kinds = {name.split(".")[-2]: tensor.kind.name for name, tensor in file.tensors.items()}
    assert (kinds["ffn_down"], kinds["ffn_up"]) == ("Q2_0", "Q8_0")
    assert (
        file.metadata["general.file_type"]
        == open_gguf(files("plain")[0]).metadata["general.file_type"]
    )
