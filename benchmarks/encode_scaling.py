"""How the time and the peak memory of 02_bins grow with ten times the input."""

import re
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.encode import Corpus, arguments, prepare_run, time_ours, unpack
from benchmarks.harness import Row, apart, report
from nawah_lib.runs.machine import peak_memory_gib

REPEATS = 3


def _measure(run_dir: Path, tiny: Corpus, corpus: Corpus) -> tuple[float, float]:
    time_ours(run_dir, tiny)  # Imports
    fixed = time_ours(run_dir, tiny)
    return time_ours(run_dir, corpus) - fixed, 1024 * peak_memory_gib()


def measure(run_dir: Path, tiny: Corpus, corpus: Corpus) -> list[float]:
    """Return the median seconds beyond start-up and peak MiB, each run in a new process."""
    runs = [apart(_measure, run_dir, tiny, corpus) for _ in range(REPEATS)]
    return [median(values) for values in zip(*runs, strict=True)]


def repeated(corpus: Corpus, folder: Path, times: int) -> Corpus:
    """Write each language as one file of its corpus several times, as distinct documents."""
    for language, files in corpus.items():
        with (folder / f"{language}.jsonl").open("wb") as whole:
            for number, file in enumerate(files * times):
                whole.write(
                    re.sub(rb'"text": ?"', b'"text": "%d ' % number, Path(file).read_bytes())
                )
    return {language: [str(folder / f"{language}.jsonl")] for language in corpus}


def main() -> None:
    args = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        tiny, tenth, whole = (unpack(args.data, work / str(s), s) for s in (0, 0.1, 1))
        run_dir = work / "run"
        prepare_run(run_dir, tiny if args.tokenizer else whole, args.tokenizer)
        size = sum(file.stat().st_size for file in (work / "1").iterdir()) / 1e6
        results = [measure(run_dir, tiny, c) for c in (tenth, whole, repeated(whole, work, 10))]
    rows = []
    for step, text in enumerate(["distinct text", "the same text ten times over, numbered"]):
        small, large = results[step : step + 2]
        before, after = f"{size * 10 ** (step - 1):,.0f} MB", f"{size * 10**step:,.0f} MB"
        method = f"build_bins on {text}; median of {REPEATS} new processes"
        timing, baseline = f"{method}, less start-up", f"ours at {before}"
        rows += [
            Row(f"Encoding time at {after}", "s", large[0], baseline, small[0], timing, at_most=11),
            Row(
                f"Encoding memory at {after}",
                "MiB",
                large[1],
                baseline,
                small[1],
                method,
                at_most=1.3,
            ),
        ]
    report("encode_scaling", rows)


if __name__ == "__main__":
    main()
