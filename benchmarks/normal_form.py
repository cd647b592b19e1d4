"""What the standard normal form, and the search for test rows, cost 02_bins."""

import argparse
import gzip
import io
import shutil
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.harness import Row, report
from nawah_lib import BinsSettings, TokenizerSettings, build_bins, build_tokenizer

REPEATS = 9
FORMS = ("standard", "lossless")


def cpu_seconds(settings: BinsSettings) -> float:
    shutil.rmtree(settings.folder, ignore_errors=True)
    started = time.process_time()
    build_bins(settings)
    return time.process_time() - started


def compare(packed: Path, tasks: list[Path], title: str, folder: Path) -> list[Row]:
    """Build both tokenizers from one file, and time the stage with each in turn."""
    (file := folder / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    values = {"corpora": {packed.name[:2]: file}, "vocab_size": 32000}
    for form in FORMS:
        build_tokenizer(TokenizerSettings(run_dir=folder / form, normal_form=form, **values))
    runs = [BinsSettings(run_dir=folder / form, workers=1) for form in FORMS]
    runs.append(runs[0].replace(tasks=tasks))
    rounds = [[cpu_seconds(settings) for settings in runs] for _ in range(REPEATS)]
    standard, lossless, searching = map(min, zip(*rounds, strict=True))
    text = f"{title}, {file.stat().st_size / 1e6:.0f} MB"
    method = (
        "The whole stage on one file of plain JSONL, with one worker and 32,000 entries. "
        f"CPU time, the best of {REPEATS} interleaved runs, so without imports."
    )
    normal = f"02_bins with the standard normal form, {text}"
    excluding = f"02_bins leaving out SIB-200's dev and test rows, {text}"
    return [
        Row(normal, "CPU s", standard, "a lossless tokenizer", lossless, method),
        Row(excluding, "CPU s", searching, "no tasks", standard, method),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds corpus/ and tasks/")
    data, rows = parser.parse_args().data, []
    for language, title in [("ar", "Arabic"), ("en", "English")]:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            packed = data / f"corpus/{language}-train-0.jsonl.gz"
            tasks = sorted(data.resolve().glob(f"tasks/sib200-{language}-*.tsv"))
            rows += compare(packed, tasks, title, Path(folder))
    report("normal_form", rows)


if __name__ == "__main__":
    main()
