"""Fetch Wikipedia, SIB-200 and Banking77 from their public addresses, as the studies read them."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path

import fsspec
import pandas as pd

from nawah_lib.corpus.read import documents
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_folder

WIKIPEDIA = "hf://datasets/wikimedia/wikipedia/20231101.{}/train-*.parquet"
SIB200 = "hf://datasets/Davlan/sib200/data/{}/{}.tsv"
GITHUB = "https://raw.githubusercontent.com"
BANKING77 = "PolyAI-LDN/task-specific-datasets/master/banking_data"
ARBANKING77 = "SinaLab/ArBanking77/main/data"
LANGUAGES = {"ar": "arb_Arab", "en": "eng_Latn"}
ARABIC_FILES = {
    "banking77-ar-train": "MSA_PAL_train",
    "banking77-ar-dev": "MSA_PAL_val",
    "banking77-ar-test": "MSA_test",
    "dialects/banking77-palestinian-test": "PAL_test",
    "dialects/banking77-saudi-test": "Saudi_test",
}
HELD_OUT = 40  # One article in so many


def articles(language: str, words: int) -> Iterator[str]:
    """Yield the first articles of a Wikipedia that hold so many words."""
    for text in documents(WIKIPEDIA.format(language)):
        yield text
        if (words := words - len(text.split())) <= 0:
            return


def read_table(address: str, separator: str = ",") -> pd.DataFrame:
    try:
        with fsspec.open(address) as file:
            return pd.read_csv(file, sep=separator, dtype=str, keep_default_na=False)
    except OSError as error:
        raise InputError(f"{address}: cannot be fetched ({error!r}). It may have moved.") from None


def banking77(github: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each file's name and rows, with the English intents as labels in both languages."""
    train, test = (
        read_table(f"{github}/{BANKING77}/{split}.csv").rename(columns={"category": "label"})
        for split in ("train", "test")
    )
    dev = train.sample(frac=0.1, random_state=0).sort_index()
    yield from {
        "banking77-en-train": train.drop(dev.index),
        "banking77-en-dev": dev,
        "banking77-en-test": test,
    }.items()
    intents = read_table(f"{github}/{ARBANKING77}/Banking77_intents.csv")
    english = dict(zip(intents.label_ar, intents.label_en.str.replace(" ", "_"), strict=True))
    for name, source in ARABIC_FILES.items():
        rows = read_table(address := f"{github}/{ARBANKING77}/Banking77_Arabized_{source}.csv")
        labels = rows.label.map(english)
        if len(unknown := rows.label[~labels.isin(train.label)]):
            raise InputError(
                f"{address}: the label {unknown.iloc[0]!r} is no intent of BANKING77. The source "
                "has changed: add it to the map of intents in fetch.py."
            )
        yield name, rows.assign(label=labels)


def fetch(folder: Path, words: int = 6_000_000, github: str = GITHUB) -> None:
    """Write corpus/, tasks/ and intents/ into a new folder, which appears only when it is whole."""
    if folder.exists():
        raise InputError(f"{folder}: is there already. Move it away, or name another folder.")
    with atomic_folder(folder) as out:
        tables = {f"intents/{name}": rows[["label", "text"]] for name, rows in banking77(github)}
        for language, code in LANGUAGES.items():
            for split in ("train", "dev", "test"):
                rows = read_table(SIB200.format(code, split), "\t")
                tables[f"tasks/sib200-{language}-{split}"] = rows
        for name, rows in tables.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            rows.to_csv(out / f"{name}.tsv", sep="\t", index=False)
        (out / "corpus").mkdir()
        for language in LANGUAGES:
            lines = [json.dumps({"text": text}) + "\n" for text in articles(language, words)]
            valid = lines[::HELD_OUT]
            del lines[::HELD_OUT]
            for name, own in {"train-0": lines, "valid": valid}.items():
                packed = gzip.compress("".join(own).encode(), mtime=0)
                (out / f"corpus/{language}-{name}.jsonl.gz").write_bytes(packed)
