"""How fast 02_bins turns JSONL into bins, beside tokenizers, datatrove and bare gigatoken."""

import argparse
import gzip
import io
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.harness import Row, report
from nawah_lib.runs.machine import cores
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins, tokenizer_folder
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.folder import load_tokenizer

REPEATS = 3
Corpus = dict[str, list[str]]


def unpack(data: Path, folder: Path, share: float = 1.0) -> Corpus:
    """Write the first `share` of each training file as plain JSONL; at least one line of it."""
    folder.mkdir()
    corpus: Corpus = {}
    for packed in sorted((data / "corpus").glob("*-train-*.jsonl.gz")):
        text = gzip.decompress(packed.read_bytes())
        path = folder / packed.stem
        path.write_bytes(text[: text.find(b"\n", int(share * len(text))) + 1 or None])
        corpus.setdefault(packed.name.split("-")[0], []).append(str(path))
    if not corpus:
        raise SystemExit(f"{data}: it has no corpus/LANGUAGE-train-N.jsonl.gz")
    return corpus


def prepare_run(run_dir: Path, corpus: Corpus, tokenizer: str) -> None:
    """Give the run the default tokenizer of 32,000 entries, trained here unless one is named."""
    with redirect_stdout(io.StringIO()):
        build_tokenizer(
            TokenizerSettings(
                run_dir=run_dir, corpora=corpus, vocab_size=32000, tokenizer=tokenizer
            )
        )


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokenizer", default="", help="the default tokenizer, if already trained")
    return parser


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - started


def time_ours(run_dir: Path, corpus: Corpus, **changes: Any) -> float:
    """Time `build_bins` from nothing, with the default settings but for `changes`."""
    settings = BinsSettings(run_dir=run_dir, corpora=corpus, **changes)
    shutil.rmtree(settings.folder, ignore_errors=True)
    return seconds(lambda: build_bins(settings))


def as_parquet(corpus: Corpus, folder: Path) -> Corpus:
    folder.mkdir()
    for language, files in corpus.items():
        table = pa.concat_tables(map(pyarrow.json.read_json, files))
        pq.write_table(table, folder / f"{language}.parquet", row_group_size=1000)
    return {language: [str(folder / f"{language}.parquet")] for language in corpus}


def time_tokenizers(folder: Path, corpus: Corpus, bins: Path) -> tuple[float, float]:
    """Return the seconds of the calls alone, on texts in memory, and the cores that they used.

    Our bins are checked against their ids, less those of the copies.
    """
    tokenizer, total, busy = load_tokenizer(folder), 0.0, 0.0
    for language, files in corpus.items():
        ids: dict[str, np.ndarray] = {}
        for file in files:
            texts = [json.loads(line)["text"] for line in Path(file).read_bytes().splitlines()]
            started, before = time.perf_counter(), time.process_time()
            encoded = tokenizer.encode_batch_fast(texts)
            busy += time.process_time() - before
            total += time.perf_counter() - started
            for text, row in zip(texts, encoded, strict=True):
                ids.setdefault(text.strip(), np.array(row.ids, np.uint16))
        ours = np.fromfile(bins / f"{language}.bin", "<u2")
        if not np.array_equal(np.concatenate([*ids.values()]), ours):
            raise SystemExit(f"{language}.bin does not hold the ids that tokenizers gives")
    return total, busy / total


def time_gigatoken(folder: Path, corpus: Corpus) -> float:
    import gigatoken

    spec = json.loads((folder / "tokenizer.json").read_bytes())
    # It has no NFKC, so it is spared the normal form.
    tokenizer = gigatoken.Tokenizer.from_json(json.dumps(spec | {"normalizer": None}))
    source = gigatoken.JsonlFileSource([*chain.from_iterable(corpus.values())])
    return seconds(lambda: tokenizer.encode_files(source))


def time_datatrove(folder: Path, source: Path) -> float:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer
    from loguru import logger

    logger.disable("datatrove")
    with tempfile.TemporaryDirectory() as out:
        encode = MegatronDocumentTokenizer(
            out, tokenizer_name_or_path=str(folder / "tokenizer.json"), eos_token="</s>"
        )
        executor = LocalPipelineExecutor(
            [JsonlReader(str(source)), encode], tasks=cores(), logging_dir=f"{out}/logs"
        )
        return seconds(executor.run)


def main() -> None:
    args = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        corpus, tiny = unpack(args.data, work / "all"), unpack(args.data, work / "tiny", 0)
        run_dir = work / "run"
        prepare_run(run_dir, tiny if args.tokenizer else corpus, args.tokenizer)
        folder = tokenizer_folder(BinsSettings(run_dir=run_dir))
        size = sum(file.stat().st_size for file in (work / "all").iterdir()) / 1e6
        time_ours(run_dir, tiny)  # Imports
        pairs = [(time_ours(run_dir, tiny), time_ours(run_dir, corpus)) for _ in range(REPEATS)]
        fixed, whole = map(median, zip(*pairs, strict=True))
        baseline, busy = time_tokenizers(folder, corpus, run_dir / BinsSettings.stage)
        tokens = sum(f.stat().st_size for f in (run_dir / BinsSettings.stage).glob("*.bin")) // 2
        packed = {name: [str(args.data.resolve() / f"corpus/{name}-train-*")] for name in corpus}
        others = {"gzipped JSONL": packed, "Parquet": as_parquet(corpus, work / "parquet")}
        slower = {
            name: median(time_ours(run_dir, files) for _ in range(REPEATS)) - fixed
            for name, files in others.items()
        }
        bare = median(time_gigatoken(folder, corpus) for _ in range(REPEATS))
        time_datatrove(folder, work / "tiny")
        trove = time_datatrove(folder, work / "all") - time_datatrove(folder, work / "tiny")
    ours, measure = size / (whole - fixed), "JSONL to finished bins"
    method = (
        f"{size:.0f} MB, {tokens / 1e6:.1f}M tokens; all of build_bins, median of {REPEATS}. With "
        "the defaults it normalises and deduplicates; no task is named, so no test text is sought."
    )
    less = f"{method} Its {fixed:.2f} s on one document a file are taken off."
    fully = f"{method} Loading and checking the tokenizer, the figure and the manifest count."
    calls = f"tokenizers' calls alone, once, on texts in memory, with {busy:.1f} cores busy"
    baselines = {
        "tokenizers encode_batch_fast": (
            baseline,
            15,
            f"The baseline is {calls}; the ids are equal.",
        ),
        "bare gigatoken encode_files": (
            bare,
            0.7,
            "The baseline, already loaded, does not normalise or deduplicate, and writes nothing.",
        ),
    }
    rows = []
    for name, (took, target, how) in baselines.items():
        against = name, size / took
        rows += [
            Row(measure, "MB/s", ours, *against, f"{less} {how}", at_least=target),
            Row(f"{measure}, start-up included", "MB/s", size / whole, *against, f"{fully} {how}"),
        ]
    how = f"{less} The baseline runs one task a core, once, less its start-up likewise."
    rows.append(
        Row(measure, "MB/s", ours, "datatrove MegatronDocumentTokenizer", size / trove, how)
    )
    how = f"{less} The same documents, counted in MB of plain JSONL."
    rows += [
        Row(f"{name} to finished bins", "MB/s", size / took, "ours on plain JSONL", ours, how)
        for name, took in slower.items()
    ]
    report("encode", rows)


if __name__ == "__main__":
    main()
