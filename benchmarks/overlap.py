"""The CPU time of the overlap check in 02, 04 and 05, beside that of the rest of each stage."""

import io
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

from benchmarks.encode import arguments, prepare_run, unpack
from benchmarks.harness import RESULTS, Row, report
from nawah_lib.bins.overlap import Overlap
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins
from nawah_lib.stages.ngram.settings import NGramSettings
from nawah_lib.stages.ngram.stage import run_ablation
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.pretrain.stage import run_pretraining

PROFILE = RESULTS.parents[1] / "params/wiki"


def measure(name: str, stage: Callable[[Any], object], settings: Any, method: str) -> Row:
    """Run a stage, and count the time inside `Overlap`, which also reads what it searches."""
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any, **named: Any) -> Any:
            before = time.process_time()
            result = function(*given, **named)
            spent.append(time.process_time() - before)
            return result

        return call

    with ExitStack() as stack, redirect_stdout(io.StringIO()):
        for one in ("__init__", "leaked", "matches"):
            stack.enter_context(patch.object(Overlap, one, timed(getattr(Overlap, one))))
        started = time.process_time()
        stage(settings)
        rest = time.process_time() - started - sum(spent)
    measured = f"Overlap check in {name}"
    return Row(measured, "s of CPU", sum(spent), "the rest of the stage", rest, method, at_most=0.1)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=100, help="of each model; more favour us")
    args = parser.parse_args()
    tasks = str(args.data.resolve() / "tasks/sib200-*.tsv")

    def wiki(kind: Any, **changes: Any) -> Any:
        profile = yaml.safe_load((PROFILE / f"{kind.stage}.yaml").read_text("utf-8"))
        return kind(**profile | {"run_dir": run_dir, "max_steps": args.steps} | changes)

    with tempfile.TemporaryDirectory() as work:
        run_dir, corpus = Path(work, "run"), unpack(args.data, Path(work, "text"))
        size = sum(file.stat().st_size for file in Path(work, "text").iterdir()) / 1e6
        prepare_run(run_dir, corpus, args.tokenizer)
        bins = BinsSettings(run_dir=run_dir, corpora=corpus, workers=1)
        text = f"{size:.0f} MB of JSONL; one run, with no start-up."
        short = f"The wiki profile, cut to {args.steps} steps; all bins of {text}"
        rows = [
            measure(
                "02 with `exclude`",
                build_bins,
                bins.replace(exclude=tasks),
                f"SIB-200's sentences are sought in {text}",
            ),
            measure("02", build_bins, bins, f"Without `exclude` nothing is sought in the {text}"),
            measure(
                "04",
                run_pretraining,
                wiki(PretrainSettings, tasks=tasks, task_options={"seeds": 1, "epochs": 0}),
                f"{short} Held-out chunks and SIB-200's tests are sought; one probe, no fine-tune.",
            ),
            measure(
                "05",
                run_ablation,
                wiki(NGramSettings, seeds=1, models="causal", budgets="tokens"),
                f"{short} One seed of the causal model, at equal tokens.",
            ),
        ]
    report("overlap", rows)


if __name__ == "__main__":
    main()
