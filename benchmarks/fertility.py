"""Train the wiki profile's tokenizer, and measure it on documents that it never saw."""

import argparse
import tempfile
from pathlib import Path

import yaml

from benchmarks.harness import Row, report
from nawah_lib.corpus.read import documents
from nawah_lib.runs.figures import language_name
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.fertility import fertility_table
from nawah_lib.tokenizer.folder import load_tokenizer

LIMIT = 1.56
LANGUAGES = ("ar", "en")
PROFILE = Path(__file__).parents[1] / "params" / "wiki" / "01_tokenizer.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds corpus/ar-train-* etc.")
    parser.add_argument("--run-dir", type=Path, help="keep the stage's outputs here")
    args = parser.parse_args()
    corpus = args.data.resolve() / "corpus"
    with tempfile.TemporaryDirectory() as scratch:
        values = yaml.safe_load(PROFILE.read_text(encoding="utf-8")) | {
            "run_dir": args.run_dir.resolve() if args.run_dir else scratch,
            "corpora": {language: corpus / f"{language}-train-*" for language in LANGUAGES},
        }
        result = build_tokenizer(TokenizerSettings(**values))
        tokenizer = load_tokenizer(result.folder / "tokenizer")
    valid = {language: list(documents(corpus / f"{language}-valid*")) for language in LANGUAGES}
    rows = [
        Row(
            f"Fertility, {language_name(row.language)}",
            "tokens a word",
            row.tokens_per_word,
            "the limit",
            LIMIT,
            f"The wiki profile's {result.metrics['vocab_size']:,} entries, learnt from "
            f"{result.metrics['words'][row.language]:,} words of each language, on the "
            f"{row.words:,} words of the valid file.",
            at_most=1,
        )
        for row in fertility_table({"ours": tokenizer}, valid).itertuples()
    ]
    report("fertility", rows)


if __name__ == "__main__":
    main()
