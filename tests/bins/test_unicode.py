"""The fast encoder gives tokenizers' ids for any character, though their Unicode tables differ.

The suite thins out the large uniform ranges. `python -m tests.bins.test_unicode` leaves out none.
"""

import sys
import tempfile
import unicodedata
from itertools import chain, product
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from nawah_lib.bins import encoder
from nawah_lib.tokenizer.bpe import arabic_normalizer, assemble, frame_documents
from nawah_lib.tokenizer.folder import SPECIAL_TOKENS, save_tokenizer
from tests.bins.encoding_runs import encode, expected
from tests.bins.megatron_oracle import read
from tests.corpus.files import jsonl, write

CODE_POINTS = [point for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
CONTEXTS = "{0}Xy x{0}x X{0}X 7{0}7 .{0}. \u0628{0}\u0628\n{0}\nx'{0} {0}{0}"
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(normalizer=None, pre_tokenizer=None):
    """A tokenizer that merges the contexts with any byte, so that a wrong cut changes its ids."""
    alphabet, near = sorted(pre_tokenizers.ByteLevel.alphabet()), "xX7.'ĠĊØ¨"
    merges = sorted({*product(near, alphabet), *product(alphabet, near)})
    tokenizer = assemble(
        [merges[n] for n in np.random.default_rng(0).permutation(len(merges))], normalizer
    )
    if pre_tokenizer:
        tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def byte_fallback():
    specials = list(SPECIAL_TOKENS.values())
    tokens = [*specials, *(f"<0x{n:02X}>" for n in range(256)), "▁", "x", "▁x"]
    vocab = {token: n for n, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "x")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Strip(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.add_special_tokens(specials)
    frame_documents(tokenizer, "<s>", "</s>")
    return tokenizer


def split_by(pattern):
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), plain])


TOKENIZERS = {
    "ours": byte_level,
    "normalised": lambda: byte_level(arabic_normalizer()),
    "lowercased": lambda: byte_level(normalizers.Lowercase()),
    "gpt2": lambda: byte_level(None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "llama3 with NFC": lambda: byte_level(normalizers.NFC(), split_by(LLAMA_3)),
    "byte fallback": byte_fallback,
}


def wrongly_encoded(name, code_points, folder):
    save_tokenizer(TOKENIZERS[name](), folder)
    spec, why = encoder.choose_encoder(folder, [])
    assert spec.engine == "gigatoken", why
    texts = [CONTEXTS.format(chr(point)) for point in code_points]
    tokens, lengths = encoder.encode(spec, [text.encode() for text in texts])
    found = np.split(tokens, np.cumsum(lengths)[:-1])
    rows = zip(code_points, found, expected(folder, texts), strict=True)
    return [f"U+{point:04X}" for point, ids, right in rows if ids.tolist() != right]


def thinned(step):
    """Return the code points to try: more of those in the ranges where Unicode still grows."""
    growing = [*range(0x3400), *range(0xA4D0, 0xAC00), *range(0xFB00, 0x20000)]
    doubtful = [point for point in growing if unicodedata.category(chr(point)) == "Cn"]
    always = [*range(0x900), *range(0x2000, 0x2070), *range(0xA7C0, 0xA800), 0x3000, 0xFEFF]
    return sorted(
        {*always, *doubtful[:: 4 * step], *growing[:: 7 * step], *CODE_POINTS[:: 503 * step]}
    )


@pytest.mark.parametrize(
    ("name", "step"),
    [*product(TOKENIZERS, [16]), pytest.param("ours", 1, marks=pytest.mark.release)],
)
def test_any_character_gets_tokenizers_ids(tmp_path, name, step):
    assert wrongly_encoded(name, thinned(step), tmp_path) == []


def test_only_documents_with_a_disputed_character_go_to_tokenizers(tmp_path, monkeypatch):
    # Unicode 17 added the letters U+088F and U+323B0, and took the case from U+0295.
    rare = ["\u088fx x\u088f", "x \u0295Xy", "x\U000323b0x"]
    common = [f"x{n} \u0628\u064e\u0628 中文 \U0001f642" for n in range(100)]
    texts = [*common[:50], *rare[:2], *common[50:], rare[2]]
    save_tokenizer(byte_level(), tmp_path / "tokenizer")
    slowly, exact = [], encoder._Tokenizers.__call__
    monkeypatch.setattr(
        encoder._Tokenizers, "__call__", lambda self, some: slowly.extend(some) or exact(self, some)
    )
    corpus = write(tmp_path / "a.jsonl", jsonl(texts))
    encoded, _ = encode(tmp_path / "out", tmp_path / "tokenizer", corpus, workers=1)
    assert encoded.encoder.engine == "gigatoken"
    assert read(tmp_path / "out" / "x") == [
        [ids] for ids in expected(tmp_path / "tokenizer", texts)
    ]
    assert set(slowly) <= {text.encode() for text in rare}


@pytest.mark.parametrize(
    "flags", [{"normalized": False}, {"normalized": True, "single_word": True}]
)
def test_added_tokens_are_found_where_tokenizers_finds_them(tmp_path, flags):
    tokenizer = byte_level(normalizers.NFKC())
    tokenizer.add_tokens([AddedToken("file", **flags)])
    save_tokenizer(tokenizer, tmp_path)
    texts = ["a \ufb01le", "a file\u0301", "profiles", "a file"]
    tokens, _ = encoder.encode(encoder.choose_encoder(tmp_path, [])[0], [*map(str.encode, texts)])
    assert tokens.tolist() == list(chain(*expected(tmp_path, texts)))


if __name__ == "__main__":
    for name in sys.argv[1:] or TOKENIZERS:
        with tempfile.TemporaryDirectory() as folder:
            blocks = (CODE_POINTS[at : at + 2**15] for at in range(0, len(CODE_POINTS), 2**15))
            wrong = [one for block in blocks for one in wrongly_encoded(name, block, Path(folder))]
        print(
            f"{name}: {len(wrong)} of {len(CODE_POINTS):,} code points differ",
            *wrong[:50],
            flush=True,
        )
