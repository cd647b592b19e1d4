"""Train the wiki profile's tokenizer, plain and aligned, and score both beside XLM-R's and mBERT's.

Nothing is learnt from the texts and the words that are scored.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.harness import Row, report
from nawah_lib.corpus.read import documents
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.controls import load_tokenizers, score_tokenizers
from nawah_lib.tokenizer.gold import GoldWords
from nawah_lib.tokenizer.lexicon import read_lexicon

LIMIT = 1.56
LANGUAGES = ("ar", "en")
PROFILE = Path(__file__).parents[1] / "params" / "wiki" / "01_tokenizer.yaml"
BASELINES = {
    "XLM-R, 250,000 entries": "FacebookAI/xlm-roberta-base",
    "mBERT, 120,000 entries": "google-bert/bert-base-multilingual-cased",
}
TEXTS = {  # Label -> its title, and its file
    "ar": ("Arabic", "corpus/ar-valid*"),
    "en": ("English", "corpus/en-valid*"),
    "saudi": ("Saudi queries", "intents/dialects/banking77-saudi-test.tsv"),
}
OURS = {
    "plain": "The wiki profile's 32,000 entries.",
    "aligned": "The same with alpha 1 and the supervised segmenter, which learns from the gold "
    "lists' training words; the baselines had no such lists.",
}


def rows(scores: pd.DataFrame) -> Iterator[Row]:
    """Yield each of ours beside the better baseline; the method names the other."""
    for label, own in scores.set_index("tokenizer").groupby("text", sort=False):
        title = TEXTS[str(label)][0]
        for column, name, unit, sign in [
            ("fertility", "Fertility", "tokens a word", 1),
            ("boundary_f1", "Boundary F1", "F1", -1),
        ]:
            if (values := own[column]).isna().any():
                continue
            best, other = sorted(BASELINES, key=lambda one: sign * values[one])
            scored = f"{own.gold_words.max():,} test words"
            if sign > 0:
                scored = f"{own.words.max():,} words, with unknown tokens up to "
                scored += f"{own.unknown_share.max():.2%} for the baselines and "
                scored += f"{own.unknown_share[list(OURS)].max():.2%} for ours"
            for ours, made in OURS.items():
                method = f"{made} On {scored}."
                aim = {"at_most" if sign > 0 else "at_least": 1}
                aim = aim if (ours, label) == ("aligned", "ar") else {}
                measure = f"{name}, {title}, {ours}"
                yield Row(measure, unit, values[ours], best, values[best], method, **aim)
                yield Row(measure, unit, values[ours], other, values[other], method)
                if sign > 0 and ours == "plain" and label in LANGUAGES:
                    yield Row(measure, unit, values[ours], "the limit", LIMIT, method, at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds corpus/, morphology/ etc.")
    parser.add_argument("--run-dir", type=Path, help="keep the stage's outputs here")
    args = parser.parse_args()
    data = args.data.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        values = yaml.safe_load(PROFILE.read_text(encoding="utf-8")) | {
            "run_dir": (run_dir := (args.run_dir or Path(scratch)).resolve()),
            "corpora": {language: data / f"corpus/{language}-train-*" for language in LANGUAGES},
        }
        plain = TokenizerSettings(**values)
        lists = [data / f"morphology/{language}-train.tsv" for language in LANGUAGES]
        taught = {"alpha": 1.0, "segmentation": "supervised", "annotations": lists}
        aligned = plain.replace(
            run_dir=run_dir / "aligned", controls=[*BASELINES.values()], **taught
        )
        names = [
            *(str(build_tokenizer(one).folder) for one in (plain, aligned)),
            *BASELINES.values(),
        ]
        tokenizers = dict(zip([*OURS, *BASELINES], load_tokenizers(names).values(), strict=True))
    texts = {label: list(documents(data / file)) for label, (_, file) in TEXTS.items()}
    gold = {x: GoldWords.pack(read_lexicon([data / f"morphology/{x}-test.tsv"])) for x in LANGUAGES}
    report("fertility", list(rows(score_tokenizers(tokenizers, texts, gold))))


if __name__ == "__main__":
    main()
