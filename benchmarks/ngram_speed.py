"""The speed of n-gram addressing, and what the memory and its size add to a training step."""

import time
from dataclasses import replace

import numpy as np
import torch

from benchmarks.harness import Row, report
from benchmarks.learning_data import LANGUAGES, data_parser, prepare
from nawah_lib.ablation.jobs import step_seconds
from nawah_lib.ngram import NGramLayout, ngram_row_indices
from nawah_lib.pretrain.memory import Memory, canonical_ids
from nawah_lib.stages.pretrain.data import make_data, open_bins
from nawah_lib.stages.pretrain.job import make_job, memory_config
from nawah_lib.stages.pretrain.settings import PretrainSettings

TOKENS, REPEATS, STEPS = 1_000_000, 5, 24


def plain_loop(ids: torch.Tensor, layout: NGramLayout) -> torch.Tensor:
    """The baseline: one table at a time, with the shifted ids made only once."""
    reach = layout.max_order - 1
    padded = torch.nn.functional.pad(ids, (reach, 0), value=layout.pad_token_id)
    shifted = [padded[reach - back : len(padded) - back] for back in range(reach + 1)]
    columns = []
    for table, order in enumerate(layout.table_orders):
        mixed = shifted[0] * layout.multipliers[table][0]
        for back in range(1, order):
            mixed ^= shifted[back] * layout.multipliers[table][back]
        mixed ^= mixed >> 29
        columns.append(mixed % layout.table_rows[table] + layout.table_offsets[table])
    return torch.stack(columns, dim=-1)


def addressing(ids: torch.Tensor) -> Row:
    layout = NGramLayout.build([2, 3], 8, 2**20, 16, 1)
    assert torch.equal(ngram_row_indices(ids, layout), plain_loop(ids, layout))
    seconds = np.empty((REPEATS, 2))
    for repeat in range(REPEATS):
        for place, function in enumerate((ngram_row_indices, plain_loop)):
            started = time.perf_counter()
            function(ids, layout)
            seconds[repeat, place] = time.perf_counter() - started
    ours, theirs = len(ids) / 1e6 / np.median(seconds, axis=0)
    method = f"Orders 2 and 3, 8 heads each; median of {REPEATS} in turns, after one untimed call."
    measure = "Addressing 1M tokens into 16 tables"
    return Row(measure, "M tokens/s", ours, "a torch loop over the tables", theirs, method, 5)


def main() -> None:
    parser = data_parser(__doc__)
    args = parser.parse_args()
    folder = prepare(args.data, args.work / "data")
    bins = {language: folder / f"{language}-train.bin" for language in LANGUAGES}
    settings = PretrainSettings(bins=bins, tokenizer_dir=folder / "tokenizer", device="cpu")
    data = make_data(settings, sources := open_bins(settings))
    text = [source.read(0, TOKENS // len(sources)) for source in sources.values()]
    rows = [addressing(canonical_ids(data)[np.concatenate(text).astype(np.int64)])]

    large = memory_config(settings)
    small_rows = large.layout(1).total_rows
    while large.layout(1).total_rows < 10 * small_rows:
        large = replace(large, table_rows=large.table_rows + 4096)
    jobs = {
        "none": make_job(settings, data, 10 * STEPS),
        "memory": make_job(settings, data, 10 * STEPS, memory=Memory(memory_config(settings))),
        "large": make_job(settings, data, 10 * STEPS, memory=Memory(large)),
    }
    seconds = step_seconds(jobs, list(range(STEPS)))
    none, memory, tenfold = (1000 * np.median(seconds[name]) for name in jobs)
    method = (
        f"04_pretrain's 6M BERT, fast recipe and default memory ({small_rows:,} rows in all), "
        f"32 × 128 tokens; hashing, fetching and the sparse update count; median of {STEPS} "
        "steps in turns."
    )
    rows += [
        Row("Step with the memory", "ms", memory, "no memory", none, method, at_most=1.10),
        Row(
            "Step with ten times the rows",
            "ms",
            tenfold,
            "the default rows",
            memory,
            f"As above, with {large.layout(1).total_rows:,} rows.",
            at_most=1.15,
        ),
    ]
    report("ngram_speed", rows)


if __name__ == "__main__":
    main()
