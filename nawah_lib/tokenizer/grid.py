"""The grid of aligned tokenizers: their names, and their folders, which have GPT-2's two files."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, models

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.dictionary import BpeModel
from nawah_lib.tokenizer.folder import compact_json, write_files

GRID_SIZES = [8_192, 16_384, 32_768, 50_256, 100_512]
TABLES = ("a", "b", "c_aligned", "c_inverted", "c_inverted_vs_aligned")
END_OF_TEXT = "<|endoftext|>"
_FOLDER = re.compile(r"tokenizer_gpt2_(\d+)_mi?\d{3}_(.+)")


class Variant(NamedTuple):
    """One way to train, which gives a tokenizer of each size."""

    inverted: bool
    alpha: float

    @property
    def name(self) -> str:
        """`m050` for alpha 0.5, and `mi050` for it inverted."""
        return f"{'mi' if self.inverted else 'm'}{round(100 * self.alpha):03}"

    def folder_name(self, size: int, corpus: str) -> str:
        """Return the name of this tokenizer's folder."""
        return f"tokenizer_gpt2_{size}_{self.name}_{corpus}"

    def label(self, size: int) -> dict[str, Any]:
        """Return the columns that every row starts with."""
        return {
            "name": self.name,
            "alignment": self.alpha,
            "inverted": str(self.inverted).lower(),
            "vocab_size": size,
        }


PLAIN = Variant(False, 0.0)


class Grid(NamedTuple):
    """A tokenizer for each size and variant, in the order of the tables' rows."""

    sizes: Sequence[int]
    variants: Sequence[Variant]
    load: Callable[[int, Variant], BpeModel]


def tokenizer_spec(model: BpeModel, template: Tokenizer) -> dict[str, Any]:
    """Return the tokenizer.json of a model that normalises and splits text as `template` does.

    `<|endoftext|>` takes the next id. Building a `Tokenizer` would take longer than the training.
    """
    spec = json.loads(template.to_str())
    vocab = dict(zip(model.tokens, range(len(model.tokens)), strict=True))
    end = {"id": vocab.setdefault(END_OF_TEXT, len(vocab)), "content": END_OF_TEXT}
    spec["model"] |= {"vocab": vocab, "merges": model.spelt_merges()}
    return spec | {"added_tokens": [spec["added_tokens"][0] | end], "post_processor": None}


def write_grid(root: Path, grid: Grid, corpus: str, template: Tokenizer) -> None:
    """Write a folder that `AutoTokenizer` loads for each tokenizer."""
    specials = dict.fromkeys(["bos_token", "eos_token", "unk_token"], END_OF_TEXT)
    for size, variant in product(grid.sizes, grid.variants):
        folder = root / variant.folder_name(size, corpus)
        spec = tokenizer_spec(grid.load(size, variant), template)
        if spec["model"]["vocab"][END_OF_TEXT] != size:
            raise InputError(
                f"The dictionary teaches the token {END_OF_TEXT}, which {folder.name} keeps for "
                "the end of a text. Remove the pre-tokens that hold it from the dictionary."
            )
        write_files(folder, spec, specials)
        lines = ["#version: 0.2", *map(" ".join, spec["model"]["merges"]), ""]
        (folder / "merges.txt").write_bytes("\n".join(lines).encode())
        (folder / "vocab.json").write_bytes(compact_json(spec["model"]["vocab"]) + b"\n")


def read_folder(folder: Path, size: int) -> BpeModel:
    """Read GPT-2's two files. Special tokens with ids from `size` on are not part of the model."""
    try:
        entries, pairs = models.BPE.read_file(f"{folder}/vocab.json", f"{folder}/merges.txt")
        vocab = {token: place for token, place in entries.items() if place < size}
        merges = [(vocab[left], vocab[right], vocab[left + right]) for left, right in pairs]
        if sorted(vocab.values()) != list(range(size)):
            raise ValueError(f"it has {len(vocab):,} tokens below that id")
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"{folder}: not a BPE of {size:,} tokens ({error!r}). Check its "
            "vocab.json and merges.txt, or leave that size out."
        ) from None
    tokens = sorted(vocab, key=vocab.__getitem__)
    return BpeModel(tokens, np.array(merges, np.int64).reshape(-1, 3), str(folder))


def sizes_and_corpora(root: Path) -> tuple[list[int], list[str]]:
    """Return those that the names of the tokenizers in a folder have."""
    found = [match for path in root.glob("*/") if (match := _FOLDER.fullmatch(path.name))]
    return sorted({int(match[1]) for match in found}), sorted({match[2] for match in found})


def find_grid(root: Path, sizes: Sequence[int], variants: Sequence[Variant], corpus: str) -> Grid:
    """Locate a whole grid. `corpus` matters only where `root` has tokenizers of several."""
    present, corpora = sizes_and_corpora(root)
    corpus = corpora[0] if len(corpora) == 1 else corpus
    for size, variant in product(sizes, variants):
        if not (folder := root / variant.folder_name(size, corpus)).is_dir():
            raise InputError(
                f"{folder}: no such folder; found the sizes {present} and the corpora {corpora}. "
                "Set tokenizers_dir, vocab_sizes, alphas and corpus_name to a whole grid, or name "
                "a single tokenizer in controls."
            )
    return Grid(sizes, variants, lambda n, one: read_folder(root / one.folder_name(n, corpus), n))
