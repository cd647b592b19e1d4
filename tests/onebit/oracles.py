"""Independent ways to read, change and run GGUF files: NumPy, gguf's own classes and llama.cpp."""

import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

TEXT = "One bit, then the rest: بِتٌّ واحد يكفي 2024!"


def expand_q1(rows):
    blocks = np.asarray(rows).reshape(-1, 18)
    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) * 2 - 1
    return (scales * signs).reshape(len(rows), -1)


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
    dense = {
        name: expand_q1(data) if kind == Type.Q1_0 else gguf.dequantize(data, kind)
        for name, (data, kind) in read_tensors(source).items()
    }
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


def llama_logits(model, folder, adapter=None, text=TEXT):
    """Return llama.cpp's token ids, and its logits at the last of them."""
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "-c", 256, "--no-warmup"]
    lora = ["--lora", adapter] if adapter else []
    saving = ["--save-logits", "--logits-output-dir", folder]
    llama("llama-debug", "-m", model, "-p", text, "--no-escape", *exact, *lora, *saving)
    stem = Path(folder) / f"llamacpp-{Path(model).stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", "f4")
