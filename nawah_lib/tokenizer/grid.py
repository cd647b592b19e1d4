"""The grid of aligned tokenizers: their names, and their folders in GPT-2's format."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_folder

TABLES = ("a", "b", "c_aligned", "c_inverted", "c_inverted_vs_aligned")
END_OF_TEXT = "<|endoftext|>"
_FOLDER = re.compile(r"tokenizer_gpt2_(\d+)_mi?\d{3}_(.+)")
_CONFIG = {
    "tokenizer_class": "GPT2Tokenizer",
    "add_prefix_space": False,
    "clean_up_tokenization_spaces": False,
    **dict.fromkeys(["bos_token", "eos_token", "unk_token"], END_OF_TEXT),
}


class Variant(NamedTuple):
    """One way to train, which gives a tokenizer of each size."""

    inverted: bool
    hundredths: int

    @property
    def name(self) -> str:
        """`m050` for alpha 0.5, and `mi050` for it inverted."""
        return f"{'mi' if self.inverted else 'm'}{self.hundredths:03}"

    def folder_name(self, size: int, corpus: str) -> str:
        """Return the name of this tokenizer's folder."""
        return f"tokenizer_gpt2_{size}_{self.name}_{corpus}"

    def label(self, size: int) -> dict[str, Any]:
        """Return the columns that every row starts with."""
        return {
            "name": self.name,
            "alignment": self.hundredths / 100,
            "inverted": str(self.inverted).lower(),
            "vocab_size": size,
        }


PLAIN = Variant(False, 0)
Folders = dict[int, dict[Variant, Path]]
"""Size -> variant -> folder, in the order of the tables' rows."""


def write_folder(folder: Path, tokens: Sequence[str], merges: Sequence[tuple[str, str]]) -> None:
    """Write, atomically, a folder that `AutoTokenizer` loads. `<|endoftext|>` takes the next id."""
    vocab = {token: place for place, token in enumerate([*tokens, END_OF_TEXT])}
    if len(vocab) == len(tokens):
        raise InputError(
            f"The dictionary teaches the token {END_OF_TEXT}, which {folder.name} keeps for the "
            "end of a text. Remove the pre-tokens that hold it from the dictionary."
        )
    texts = {
        "vocab.json": json.dumps(vocab, ensure_ascii=False, separators=(",", ":")),
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, merges)]),
        "tokenizer_config.json": json.dumps(_CONFIG, indent=2),
    }
    with atomic_folder(folder) as partial:
        for name, text in texts.items():
            (partial / name).write_bytes(f"{text}\n".encode())


def read_folder(folder: Path, size: int) -> tuple[list[str], list[int]]:
    """Return the tokens by id, and each merge's left, right and new id, one after another.

    Special tokens with ids from `size` on are not part of the vocabulary.
    """
    path = folder / "vocab.json"
    try:
        entries = json.loads(path.read_bytes())
        vocab = {token: place for token, place in entries.items() if place < size}
        tokens = sorted(vocab, key=vocab.__getitem__)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not JSON of token -> id ({error}). Save it again.") from None
    reached = len(vocab) - (END_OF_TEXT in vocab and len(vocab) < size)
    if sorted(vocab.values()) != list(range(size)):
        cause = f"{reached:,} tokens" if reached != size else "repeated or negative ids"
        raise InputError(
            f"{path}: has {cause}, so it does not reach the size {size:,} in its folder's name. "
            "Train it on a larger dictionary, or leave that size out."
        )
    path = folder / "merges.txt"
    merges: list[int] = []
    for number, line in text_lines(path):
        if not (pair := line.split()) or line.startswith("#version"):
            continue
        try:
            left, right = pair
            merges += vocab[left], vocab[right], vocab[left + right]
        except (ValueError, KeyError):
            raise InputError(
                f"{path}, line {number}: {line[:60]!r} is not two of the {size:,} tokens of "
                "vocab.json that make a third. Check that both files are of one tokenizer, "
                "and of the size in the folder's name."
            ) from None
    return tokens, merges


def sizes_in(root: Path) -> list[int]:
    """Return the sizes that a folder of tokenizers has."""
    return sorted({int(match[1]) for match in _matches(root)})


def _matches(root: Path) -> list[re.Match[str]]:
    if not root.is_dir():
        raise InputError(f"{root}: no such folder. Check tokenizers_dir.")
    found = [m for path in root.iterdir() if path.is_dir() and (m := _FOLDER.fullmatch(path.name))]
    if not found:
        raise InputError(
            f"{root}: holds no folder named like {PLAIN.folder_name(8192, '<corpus>')}. "
            "Set tokenizers_dir to the folder that holds the grid's folders. To score one "
            "tokenizer, such as 01's, name it in controls (--controls), or use `nawah tokenizers`."
        )
    return found


def find_folders(
    root: Path, sizes: Sequence[int], variants: Sequence[Variant], corpus: str
) -> Folders:
    """Locate a whole grid. `corpus` matters only where `root` has tokenizers of several."""
    corpora = sorted({match[2] for match in _matches(root)})
    if len(corpora) > 1 and corpus not in corpora:
        raise InputError(
            f"{root}: holds tokenizers of the corpora {', '.join(corpora)}. "
            "Set corpus_name to one of them."
        )
    corpus = corpus if corpus in corpora else corpora[0]
    folders = {size: {v: root / v.folder_name(size, corpus) for v in variants} for size in sizes}
    missing = [
        folder / name if folder.is_dir() else folder
        for of_size in folders.values()
        for folder in of_size.values()
        for name in ("vocab.json", "merges.txt")
        if not (folder / name).is_file()
    ]
    if missing:
        more = f", with {n} more" if (n := len(set(missing)) - 1) else ""
        raise InputError(
            f"{missing[0]}: missing from the grid{more}. Add it, or set vocab_sizes and alphas "
            f"to what is there (sizes {', '.join(map(str, sizes_in(root)))})."
        )
    return folders
