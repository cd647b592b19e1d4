"""Held-out loss with the n-gram memory and with its two controls, at equal training time.

With `--rates`, each arm first gets the best of those multiples of the learning rate, judged on the
last documents of the training files.
"""

import tempfile
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.harness import RESULTS, Row, report
from benchmarks.learning_data import LANGUAGES, data_parser, prepare
from nawah_lib import NGramSettings, load_data
from nawah_lib.ablation.design import NAMES
from nawah_lib.ablation.study import Ablation
from nawah_lib.ablation.text import StudyText
from nawah_lib.ablation.verdict import conclude, gains, summarise
from nawah_lib.bins.tokens import Tokens, open_tokens
from nawah_lib.pretrain.data import Data

PROFILE = RESULTS.parents[1] / "params/wiki/05_ngram.yaml"
WORTHWHILE = 0.05  # Nats a token
RATES = {"causal": [], "masked": [0.25, 0.5, 1.0, 2.0]}  # The causal recipe is tuned at this size.


def tune(
    settings: NGramSettings, data: Data, rates: list[float], scratch: Path
) -> dict[str, float]:
    """Return each arm's best rate."""
    trials, text = [], StudyText(data, settings.holdout_chunks)
    for rate in rates:
        trial = settings.replace(rate_scale=rate, seeds=[0], budgets="tokens")
        study = Ablation(trial.design(), text, scratch / f"rate-{rate:g}")
        trials.append(study.run()["ablation"].assign(rate=rate))
    table = pd.concat(trials)
    losses = table.pivot(index="rate", columns="memory", values="loss")
    print(losses)
    return losses.idxmin().to_dict()


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--model", choices=RATES, nargs="+", default=list(RATES))
    parser.add_argument("--steps", type=int, help="of the full memory (default: the profile's)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="*", help=f"(default: {RATES})")
    parser.add_argument("--resume", type=Path, help="keep finished runs in this folder")
    args = parser.parse_args()
    folder = prepare(args.data, args.work / "data")
    profile = NGramSettings(**yaml.safe_load(PROFILE.read_text()))
    valid = {language: open_tokens(folder / f"{language}-valid.bin") for language in LANGUAGES}
    for model in args.model:
        settings = profile.replace(
            bins={language: folder / f"{language}-train.bin" for language in LANGUAGES},
            tokenizer_dir=folder / "tokenizer",
            models=model,
            budgets="time",
            max_steps=args.steps or profile.max_steps,
            seeds=args.seeds,
        )
        with tempfile.TemporaryDirectory() as temporary:
            rates = RATES[model] if args.rates is None else args.rates
            rows = measure(settings, valid, rates, (args.resume or Path(temporary)) / model)
        report("ngram_ablation" + "_masked" * (model == "masked"), rows)


def measure(
    settings: NGramSettings, valid: dict[str, Tokens], rates: list[float], scratch: Path
) -> list[Row]:
    data, tuned = load_data(settings.pretraining(settings.seed)), ""
    if rates:
        best = tune(settings, data, rates, scratch)
        settings = settings.replace(rate_scale=best)
        chosen = ", ".join(f"{NAMES[name]} {rate:g}" for name, rate in best.items())
        tuned = f" Each arm has the best of {rates} times the recipe's rates: {chosen}."
        scratch /= "-".join(f"{rate:g}" for rate in best.values())
    text = StudyText(data, settings.holdout_chunks, valid)
    tables = Ablation(settings.design(), text, scratch).run()
    runs, chunks = tables["ablation"], tables["chunks"]
    print(runs.to_string(index=False))
    print(conclude(runs, chunks, settings.steps / text.steps_per_pass, text.remarks))
    arms, rows = summarise(runs).set_index("memory"), []
    for gain in gains(runs, chunks).itertuples():
        full, control = arms.loc["full"], arms.loc[gain.control]
        method = (
            f"The wiki profile's model and memory, {settings.seeds} seeds, {text.held_out.size:,} "
            f"tokens of the valid files: loss {full.loss:.3f} after {full.steps:,} steps "
            f"({runs.tokens.min():,} tokens, {full.seconds:.1f} s) against {control.loss:.3f} "
            f"after {control.steps:,} ({control.seconds:.1f} s); 95% interval of the gain "
            f"{gain.low:.3f} to {gain.high:.3f}.{tuned}"
        )
        name = f"Gain over {NAMES[gain.control]} at equal time, {gain.model} model"
        rows.append(
            Row(name, "nats a token", gain.gain, "the limit", WORTHWHILE, method, at_least=1)
        )
    return rows


if __name__ == "__main__":
    main()
