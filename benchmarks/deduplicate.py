"""What deduplication costs 02_bins in time and memory, on a large corpus and on short lines."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.encode import Corpus, arguments, prepare_run, time_ours, unpack
from benchmarks.encode_scaling import repeated
from benchmarks.harness import Row, apart, report
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.machine import peak_memory_gib


def _measure(run_dir: Path, tiny: Corpus, corpus: Corpus, deduplicate: bool) -> tuple[float, float]:
    time_ours(run_dir, tiny, workers=1)  # Imports
    started = time.process_time()
    time_ours(run_dir, corpus, workers=1, deduplicate=deduplicate)
    return time.process_time() - started, 1024 * peak_memory_gib()


def compare(
    name: str, run_dir: Path, tiny: Corpus, corpus: Corpus, how: str, repeats: int
) -> list[Row]:
    """Build the bins without deduplication and with it, in turns, each time in a new process."""
    runs = [apart(_measure, run_dir, tiny, corpus, on) for on in (False, True) * repeats]
    without, ours = ([*map(median, zip(*runs[on::2], strict=True))] for on in (0, 1))
    kept, drops = (read_csv(run_dir / "02_bins" / f"{table}.csv") for table in ("bins", "drops"))
    size = sum(Path(file).stat().st_size for files in corpus.values() for file in files) / 1e6
    method = (
        f"{how}: {size:,.0f} MB, {kept.documents.sum():,} documents kept and "
        f"{drops.records[drops.reason == 'duplicate'].sum():,} copies left out. All of build_bins "
        f"with one worker; each figure is the median of {repeats}, each run in a new process."
    )
    baseline = "deduplicate off"
    return [
        Row(f"Deduplication, {name}: time", "s of CPU", ours[0], baseline, without[0], method),
        Row(f"Deduplication, {name}: peak memory", "MiB", ours[1], baseline, without[1], method),
    ]


def as_sentences(corpus: Corpus, folder: Path) -> Corpus:
    """Write each language as plain text, with a sentence on each line."""
    for language, files in corpus.items():
        lines = (line for file in files for line in Path(file).read_bytes().splitlines())
        text = "\n".join(json.loads(line)["text"] for line in lines)
        (folder / f"{language}.txt").write_text(text.replace(". ", ".\n"), encoding="utf-8")
    return {language: [str(folder / f"{language}.txt")] for language in corpus}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        tiny, whole = unpack(args.data, work / "tiny", 0), unpack(args.data, work / "all")
        prepare_run(run_dir := work / "run", tiny if args.tokenizer else whole, args.tokenizer)
        how = "The corpus ten times over, with a number before each document to make it distinct"
        rows = compare(
            "ten times the corpus", run_dir, tiny, repeated(whole, work, 10), how, args.repeats
        )
        how = "The corpus once, as plain text with a sentence on each line"
        rows += compare("short lines", run_dir, tiny, as_sentences(whole, work), how, args.repeats)
    report("deduplicate", rows)


if __name__ == "__main__":
    main()
