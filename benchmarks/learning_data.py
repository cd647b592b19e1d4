"""The token files on which training recipes are compared.

The tokenizer is a plain `BpeTrainer` run that owes nothing to our own stages, so that the stored
baseline losses stay valid while those change.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from nawah_lib.runs.files import atomic_folder
from nawah_lib.stages.pretrain.settings import PretrainSettings

WORK = Path(__file__).resolve().parents[1] / "outputs" / "benchmarks" / "learning"
LANGUAGES = ("ar", "en")
SPECIALS = {
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def data_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that every benchmark on these token files takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds corpus/")
    parser.add_argument("--work", type=Path, default=WORK, help="for the bins")
    return parser


def _texts(data: Path, language: str, split: str) -> list[str]:
    texts = []
    for path in sorted((data / "corpus").glob(f"{language}-{split}*.jsonl.gz")):
        with gzip.open(path, "rb") as lines:
            texts += [json.loads(line)["text"] for line in lines]
    if not texts:
        raise SystemExit(f"{data}/corpus has no {language}-{split}*.jsonl.gz; see --data.")
    return texts


def prepare(data: Path, folder: Path) -> Path:
    """Write `tokenizer/` and `<language>-<train|valid>.bin` to `folder`, unless it is there."""
    if folder.exists():
        return folder
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(O200K), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=32_000,
        special_tokens=list(SPECIALS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((t for x in LANGUAGES for t in _texts(data, x, "train")), trainer)
    with atomic_folder(folder) as out:
        wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIALS)
        wrapped.save_pretrained(out / "tokenizer")
        tokenizer.encode_special_tokens = True
        for language in LANGUAGES:
            for split in ("train", "valid"):
                encoded = tokenizer.encode_batch_fast(_texts(data, language, split))
                ids = [np.array([1, *one.ids, 2], dtype="<u2") for one in encoded]
                np.concatenate(ids).tofile(out / f"{language}-{split}.bin")
    return folder


def pretrain_settings(folder: Path) -> PretrainSettings:
    """Return settings for steps of 32 × 128 on the training files, in the baseline's order."""
    return PretrainSettings(
        bins={language: folder.absolute() / f"{language}-train.bin" for language in LANGUAGES},
        tokenizer_dir=folder.absolute() / "tokenizer",
        seq_len=128,
        chunks_per_step=32,
        holdout_chunks=2048,
        device="cpu",
    )
