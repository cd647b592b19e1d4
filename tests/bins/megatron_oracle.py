"""Datasets as plain lists, written and read by megatron-core and by nothing of ours."""

import warnings

import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

TYPES = ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"]


def build(prefix, documents, dtype="uint16", multimodal=False):
    """Write documents, each a list of sequences. A sequence's mode is its length modulo 5."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", getattr(np, dtype), multimodal)
    for document in documents:
        lengths = [len(sequence) for sequence in document]
        builder.add_document(sum(document, []), lengths, [length % 5 for length in lengths])
    builder.finalize(f"{prefix}.idx")
    return prefix


def read(prefix, multimodal=False):
    """Return a dataset's documents, having checked its modes."""
    dataset = IndexedDataset(str(prefix), multimodal=multimodal)
    sequences = []
    for place in range(len(dataset)):
        tokens, mode = dataset[place] if multimodal else (dataset[place], None)
        assert mode is None or mode == len(tokens) % 5
        sequences.append(tokens.tolist())
    bounds = dataset.document_indices.tolist()
    assert bounds[0] == 0
    return [sequences[a:b] for a, b in zip(bounds, bounds[1:], strict=False)]


def random_documents(seed, count=12, least=1):
    """With `least` 0, some documents have no sequence and some sequences no token."""
    rng = np.random.default_rng(seed)
    return [
        [
            rng.integers(0, 100, rng.integers(least, rng.choice([3, 10, 40]))).tolist()
            for _ in range(rng.integers(least, 4))
        ]
        for _ in range(count)
    ]


def contents(folder):
    """Return name -> bytes of a folder's visible files."""
    files = sorted(folder.glob("[!.]*"))
    return {file.name: file.read_bytes() for file in files if file.is_file()}
