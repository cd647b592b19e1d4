"""Write small ternary models with random weights, adapters for them, and llama.cpp's logits.

    python -m tests.onebit.golden.make ORACLE

ORACLE is oracle.cpp, linked with a libllama that has Q2_0 and `prism.hadamard.*`. The committed
files come from the one in the source of llama-cpp-python 0.3.38. It packs the weights and expands
them again, since on a packed file it rounds activations to 8 bits.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

from nawah_lib.onebit import create_adapter, standin
from tests.onebit.oracles import read_tensors, rewrite, with_random_b

FOLDER = Path(__file__).parent
IDS = [5, 200, 17, 99, 256, 3, 64, 128]
SMALL = standin.Shape("qwen3", 1, 128, 256, 2, 1, 64, 258, True)
HYBRID = standin.Shape("qwen35", 4, 64, 128, 2, 1, 64, 258, False, 2, 6, 32)
# Each model's shape, and the keys of its rotation that differ from the others'
CASES = {
    "plain": (SMALL, None),
    "tied": (SMALL, {"version": 2, "tied_output": True, "block_size": 128}),
    "grouped": (HYBRID, {"gdn_v_grouped": True}),
    "tiled": (HYBRID, {"sign_mode": "identity", "inverse_weight_names": None, "block_size": 16}),
}


def rotation(shape, own):
    """Rotate every matrix that llama.cpp can, but for one kind."""
    kinds = ("attn_q", "attn_k", "attn_qkv", "attn_gate", "attn_output", "ssm_out", "output")
    matrices = {
        name: layout.shape[1]
        for name, layout in standin.layouts(shape).items()
        if name.removesuffix(".weight").rpartition(".")[2]
        in (*kinds, "ffn_gate", "ffn_up", "ffn_down")
    }
    widths = sorted(set(matrices.values()))
    keys = {
        **{"version": 1, "block_size": 64, "transform": "normalized-sylvester-walsh-hadamard"},
        **{"axis": "input-last-dimension", "sign_mode": "explicit", "sign_widths": widths},
        "sign_values": np.random.default_rng(0).choice([-1, 1], sum(widths)).tolist(),
        **{"weight_names": list(matrices), "inverse_weight_names": ["token_embd.weight"]},
    }
    return {f"prism.hadamard.{key}": value for key, value in (keys | own).items()}


def draw(random, size, spread):
    weights = random.uniform(-2 * spread, 2 * spread, size).astype(np.float32)
    weights[0, :64], weights[1, :4] = 0, [4, 2, -2, -4]  # A block of zeros, and two ties
    return weights


def main(oracle, scratch):
    def run(*arguments):
        subprocess.run([oracle, *map(str, arguments)], check=True)

    expected, dense, out = {}, scratch / "dense.gguf", scratch / "logits"
    for name, (shape, own) in CASES.items():
        model, adapter = FOLDER / f"{name}.gguf", FOLDER / f"{shape.architecture}-lora.gguf"
        standin.write_random_model(dense, shape, [("a", "b")], 0, draw, Type.F32)
        source = rewrite(dense, scratch / "source.gguf", own and rotation(shape, own))
        run("quantize", source, model, 41)
        run("quantize", model, dense, 0)
        targets = ["all"] + ["output"] * (not shape.tied)
        create_adapter(model, scratch / "fresh.gguf", targets, rank=2, alpha=9, force=True)
        with_random_b(scratch / "fresh.gguf", adapter)
        for key, file, pairs in [
            ("base", dense, "-"),
            ("adapter", dense, adapter),
            ("packed", model, adapter),
        ]:
            run("logits", file, pairs, out, *IDS)
            expected[f"{name}.{key}"] = np.fromfile(out, "f4").reshape(len(IDS), -1)[-3:]
        if name == "plain":
            expected["unpacked_rows"] = read_tensors(source)["token_embd.weight"][0][:16]
    save_file(expected, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
