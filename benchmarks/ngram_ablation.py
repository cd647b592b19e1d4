"""Held-out loss with the n-gram memory and with its two controls, at equal training time."""

import tempfile
from pathlib import Path

import yaml

from benchmarks.harness import RESULTS, Row, report
from benchmarks.learning_data import LANGUAGES, data_parser, prepare
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.stages.ngram.ablation import Ablation, StudyText
from nawah_lib.stages.ngram.results import NAMES, WORTHWHILE, compare, conclude, summarise
from nawah_lib.stages.ngram.settings import NGramSettings
from nawah_lib.stages.pretrain.data import open_bins

PROFILE = RESULTS.parents[1] / "params/wiki/05_ngram.yaml"


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--model", choices=["causal", "masked"], default="causal")
    parser.add_argument("--steps", type=int, help="of the full memory (default: the profile's)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--resume", type=Path, help="keep finished runs in this folder")
    args = parser.parse_args()
    folder = prepare(args.data, args.work / "data")
    profile = NGramSettings(**yaml.safe_load(PROFILE.read_text()))
    settings = profile.replace(
        bins={language: folder / f"{language}-train.bin" for language in LANGUAGES},
        tokenizer_dir=folder / "tokenizer",
        models=args.model,
        budgets="time",
        max_steps=args.steps or profile.max_steps,
        seeds=args.seeds,
    )
    valid = {language: open_tokens(folder / f"{language}-valid.bin") for language in LANGUAGES}
    text = StudyText(settings, open_bins(settings.pretraining(settings.seed)), valid)
    with tempfile.TemporaryDirectory() as scratch:
        runs, _ = (study := Ablation(settings, text, args.resume or Path(scratch))).run()
    print(runs.to_string(index=False))
    print(conclude(runs, settings.max_steps / text.steps_per_pass, study.chunks, text.remarks))
    arms, rows = summarise(runs).set_index("memory"), []
    for gain in compare(runs, study.chunks).itertuples():
        full, control = arms.loc["full"], arms.loc[gain.control]
        method = (
            f"The wiki profile's model and memory, {args.seeds} seeds, {text.held_out.size:,} "
            f"tokens of the valid files: loss {full.loss:.3f} after {full.steps:,} steps "
            f"({runs.tokens.min():,} tokens, {full.seconds:.1f} s) against {control.loss:.3f} "
            f"after {control.steps:,} ({control.seconds:.1f} s); 95% interval of the gain "
            f"{gain.low:.3f} to {gain.high:.3f}."
        )
        measure = f"Gain over {NAMES[gain.control]} at equal time, {args.model} model"
        rows.append(Row(measure, "nats a token", gain.gain, "aim", WORTHWHILE, method, at_least=1))
    report("ngram_ablation", rows)


if __name__ == "__main__":
    main()
