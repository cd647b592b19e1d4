import gc
import tracemalloc

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.utils._python_dispatch import TorchDispatchMode

from nawah_lib.onebit import (
    create_adapter,
    decoders,
    kernel,
    layers,
    load_model,
    lora_parameters,
    q1,
    recompute,
)
from nawah_lib.onebit.container import BLOCK_SIZES, StoredTensor
from tests.onebit.oracles import expand_any, expand_q1, with_random_b

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def packed_matrix(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    return q1.quantise(random.normal(size=(rows, columns)) * random.uniform(0.1, 2, (rows, 1)))


def test_a_block_is_a_mean_magnitude_and_signs_lowest_bit_first():
    weights = np.full((1, 128), -0.5, np.float32)
    weights[0, [0, 9, 127]] = 0.0, 1.0, 0.5
    packed = q1.quantise(weights)
    assert packed.tobytes() == b"\x00\x38" + b"\x01\x02" + bytes(13) + b"\x80"
    assert q1.expand(torch.from_numpy(packed))[0, [0, 1, 9, 127]].tolist() == [0.5, -0.5, 0.5, 0.5]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, 1, 128), (8, 48, 256), (17, 65, 128), (16, 1100, 384), (150, 130, 256), (0, 4, 128)],
)
def test_fused_kernel_and_torch_path_equal_the_dense_product(
    tokens, rows, columns, device, monkeypatch
):
    monkeypatch.setattr(layers, "CPU_TILE", 37 * columns)
    monkeypatch.setattr(layers, "GPU_TILE", 37 * columns)
    packed = packed_matrix(rows, columns)
    dense, packed = torch.from_numpy(expand_q1(packed)).double(), torch.from_numpy(packed)
    generator = torch.Generator().manual_seed(tokens)
    for backward, matrix in [(False, dense.T), (True, dense)]:
        values = torch.randn(len(matrix), tokens, generator=generator).T  # Not contiguous
        fused = kernel.fused_multiply(values, packed, backward)
        tiled = layers.tiled_multiply(
            values.to(device), packed.to(device), Type.Q1_0, columns, backward
        )
        for product in (fused, tiled.cpu()):
            torch.testing.assert_close(
                product.double(), values.double() @ matrix, atol=2e-4, rtol=0
            )


def test_every_float16_scale_is_read_exactly():
    scales = np.arange(2**16, dtype=np.uint16)
    scales = scales[np.isfinite(scales.view(np.float16))]
    packed = np.full((len(scales), 18), 255, np.uint8)
    packed[:, :2] = scales.view(np.uint8).reshape(-1, 2)
    product = kernel.fused_multiply(torch.eye(128)[:1], torch.from_numpy(packed), False)
    assert np.array_equal(product[0].numpy(), scales.view(np.float16).astype(np.float32))


def test_results_do_not_depend_on_the_threads_and_leave_their_number_alone():
    packed, before = torch.from_numpy(packed_matrix(200, 128)), torch.get_num_threads()
    values = {False: torch.randn(9, 128), True: torch.randn(40, 200)}
    results = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append([kernel.fused_multiply(x, packed, back) for back, x in values.items()])
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_the_kernel_refuses_a_wrong_width_rather_than_read_past_it():
    with pytest.raises(ValueError, match="128 values"):
        kernel.fused_multiply(torch.zeros(2, 64), torch.from_numpy(packed_matrix(4, 128)), False)


@pytest.mark.parametrize("kind", [Type.Q1_0, Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_1])
def test_a_layer_of_any_type_gives_dense_gradients_and_saves_nothing(kind):
    weights = np.random.default_rng(1).normal(size=(40, 256)).astype(np.float32)
    rows = q1.quantise(weights, kind)
    dense = torch.from_numpy(expand_any(rows, kind))
    layer = layers.PackedLinear("w", StoredTensor(kind, (40, 256), rows.view(np.uint8)))
    inputs, slope, saved = torch.randn(2, 3, 256, requires_grad=True), torch.randn(2, 3, 40), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        out = layer(inputs)
    out.backward(slope)
    assert saved == []
    torch.testing.assert_close(out, inputs @ dense.T, atol=1e-4, rtol=0)
    torch.testing.assert_close(inputs.grad, slope @ dense, atol=1e-4, rtol=0)


def random_rows(kind):
    """Return rows of 512 weights from random bytes, and the oracle's weights for them."""
    weights, size = BLOCK_SIZES[kind]
    rows = np.random.default_rng(kind).integers(256, size=(300, 512 // weights * size), dtype="u1")
    if weights == 1:  # Nearly every row of random floats would have one that is huge.
        rows[:, size - 1 :: size] &= 0xBF
    with np.errstate(all="ignore"):
        dense = torch.tensor(expand_any(rows, kind))
    usable = dense.isfinite().all(1)
    assert usable.sum() > 50
    return torch.from_numpy(rows)[usable], dense[usable]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", decoders.DECODERS, ids=lambda kind: kind.name)
def test_torch_expands_each_common_type_on_its_own_device(kind, device, monkeypatch):
    packed, dense = random_rows(kind)
    monkeypatch.delattr("gguf.dequantize")
    expanded = q1.expand(packed.to(device), kind)
    assert expanded.device.type == device
    assert ((expanded.cpu() - dense).abs() <= 1e-6 * dense.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("kind", decoders.DECODERS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_decoder_gives_ggufs_weights_from_any_bytes(kind, dtype):
    packed, dense = random_rows(kind)
    decoded = decoders.decode_into(torch.empty(300, 512, dtype=dtype), packed, kind)
    assert torch.equal(decoded, dense.to(dtype))


# Every decoder serves the same loops, so a type with 1, 32 and 256 weights in a block will do.
@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0, Type.Q6_K], ids=lambda kind: kind.name)
def test_decoded_weights_give_the_dense_products_in_either_precision(kind, monkeypatch):
    packed, dense = random_rows(kind)
    monkeypatch.setattr(layers, "CPU_TILE", 37 * 512)
    values, slope = torch.randn(2, 512), torch.randn(2, len(dense))
    for product, left, right, tolerance in [
        (decoders.multiply_few(values, packed, kind), values, dense.T, 1e-6),
        (layers.tiled_multiply(values, packed, kind, 512, False), values, dense.T, 1e-6),
        (layers.tiled_multiply(slope, packed, kind, 512, True), slope, dense, 1e-6),
        (layers.tiled_multiply(values.bfloat16(), packed, kind, 512, False), values, dense.T, 0.02),
        (layers.tiled_multiply(slope.bfloat16(), packed, kind, 512, True), slope, dense, 0.02),
    ]:
        error = (product - left.double() @ right.double()).abs()
        assert (error <= tolerance * left.abs() @ right.abs()).all()
    with pytest.raises(ValueError, match="not 256 long"):
        decoders.multiply_few(values[:, :256], packed, kind)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "auto"])
def test_kept_products_spare_work_and_change_gradients_by_rounding_at_most(
    precision, converted, tmp_path, monkeypatch
):
    path, ids = converted("llama", "Q4_0"), torch.arange(20).view(2, 10)
    create_adapter(path, tmp_path / "fresh.gguf")
    adapter = with_random_b(tmp_path / "fresh.gguf", tmp_path / "a.gguf")
    monkeypatch.setattr("nawah_lib.onebit.model.has_bf16", lambda device: False)
    multiply, passes = layers.PackedLinear.multiply, []
    monkeypatch.setattr(
        layers.PackedLinear, "multiply", lambda *call: passes.append(call[2]) or multiply(*call)
    )

    def run(budget):
        model = load_model(path, adapter, precision=precision).train()
        if budget is not None:
            monkeypatch.setattr(recompute, "KEPT_BYTES", budget)
            recompute.recompute_blocks(model)
        passes.clear()
        # Two forward passes wait for one backward pass, and each must get its own products.
        sum(model(part, labels=part).loss for part in (ids, ids + 50)).backward()
        return passes.count(False) // 2, [p.grad for p in lora_parameters(model).values()]

    one_block = 20 * (96 + 2 * 32 + 96 + 2 * 256) * (4 if precision == "fp32" else 2)
    (count, expected), *others = map(run, (None, 2 * one_block, one_block, 0))
    assert [count, *(other[0] for other in others)] == [15, 15, 21, 27]
    for _, gradients in others:
        for ours, exact in zip(gradients, expected, strict=True):
            assert (ours - exact).norm() < (2e-3 if precision == "auto" else 1e-5) * exact.norm()


class LargestFloats(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if torch.is_tensor(out) and out.is_floating_point() and not out.is_meta:
            self.count = max(self.count, out.numel())
        return out


def test_loading_and_training_never_create_a_dense_matrix(models, adapters):
    with LargestFloats() as largest:
        model = load_model(models["qwen3"], adapters["qwen3"])
        model(torch.arange(4)[None]).logits.sum().backward()
    assert 0 < largest.count < 64 * 256  # The smallest matrix, attn_k


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("kind", ["Q1_0", "Q4_0"])
def test_no_expanded_weight_outlives_a_pass_anywhere_in_memory(
    kind, caching, converted, tmp_path, monkeypatch
):
    """The probe looks in the modules and the graph. This looks in the whole heap."""
    create_adapter(path := converted("llama", kind), tmp_path / "a.gguf")
    ids, multiply, cache = torch.arange(8)[None], layers.PackedLinear.multiply, {}
    load_model(path, tmp_path / "a.gguf")(ids, labels=ids).loss.backward()  # Loads the kernels

    def leaking(layer, *arguments):
        cache.setdefault(layer, q1.expand(layer.packed, layer.kind))
        return multiply(layer, *arguments)

    if caching:
        monkeypatch.setattr(layers.PackedLinear, "multiply", leaking)
    model = load_model(path, tmp_path / "a.gguf")
    gc.freeze()  # The collector then lists only newer objects.
    tracemalloc.start()  # It sees NumPy's arrays, which the collector does not list.
    try:
        model(ids, labels=ids).loss.backward()
        model.zero_grad()
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        sizes = [one.size for one in tracemalloc.take_snapshot().filter_traces([arrays]).traces]
        sizes += [one.nbytes for one in gc.get_objects() if type(one) is torch.Tensor]
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    assert (sum(sizes) >= 2 * 32 * 96) == caching  # The smallest matrix, in 16 bits


def test_layers_use_the_files_own_bytes_through_a_read_only_map(models, tmp_path):
    psutil = pytest.importorskip("psutil")
    if not psutil.LINUX:
        pytest.skip("lists the maps as Linux does")
    path = tmp_path / "own.gguf"
    path.write_bytes(models["qwen3"].read_bytes())
    model = load_model(path)
    (found,) = [m for m in psutil.Process().memory_maps(grouped=False) if m.path == str(path)]
    start, end = (int(address, 16) for address in found.addr.split("-"))
    assert found.perms.startswith("r--")
    assert all(start <= x.packed.data_ptr() < end for x in layers.packed_layers(model).values())
    assert model.lm_head.packed.data_ptr() == model.model.embed_tokens.packed.data_ptr()
    assert type(model).__name__ == "Qwen3ForCausalLM"
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_whole_model_on_the_torch_path_equals_the_fused_kernel(
    models, adapters, device, monkeypatch
):
    def run(place):
        model = load_model(models["qwen35"], adapters["qwen35"], device=place)
        ids = torch.arange(5, 25, device=place).view(2, 10)
        out = model(ids, labels=ids)
        out.loss.backward()
        return [out.logits.cpu(), *(p.grad.cpu() for p in lora_parameters(model).values())]

    fused = run("cpu")
    monkeypatch.setattr(
        kernel,
        "fused_multiply",
        lambda x, w, back, kind: layers.tiled_multiply(x, w, kind, w.shape[1] // 18 * 128, back),
    )
    torch.testing.assert_close(run(device), fused, atol=1e-4, rtol=1e-3)
