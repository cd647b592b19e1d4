"""One `nawah evaluate`: a model's loss on text and its scores on tasks, as one result."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from nawah_lib.bins.tokens import Tokens
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.evaluate.lineage import find_bins, open_bins
from nawah_lib.evaluate.masked import held_out_loss
from nawah_lib.evaluate.report import publishing_scores, write_scores
from nawah_lib.evaluate.scores import conclusion, score_table
from nawah_lib.evaluate.scoring import Scoring
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.study import read_tasks
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.files import RECORDS, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import finish_publishing
from nawah_lib.tokenizer.sampling import read_samples

_HOME = Path("outputs", "evaluate")
_NAME_BYTES = 120  # File systems allow 255, and locks and partial folders add to a name.


def run_evaluation(
    model: str,
    tasks: Sequence[str],
    text: Mapping[str, list[str]],
    settings: DownstreamSettings,
    *,
    text_words: int,
    bins: Sequence[str] | None,
    out: Path | None,
    save: Path | None,
    cache: Path | None,
    seed: int,
    device: str,
    force: bool,
    with_examples: bool,
) -> None:
    """Score a model, print the results and publish them. The arguments are the command's flags."""
    files, loaded = read_tasks(tasks, settings, seed)
    finish_publishing(path := Path(model))
    opened = open_bins(bins, path) if bins else find_bins(path)
    cache = cache or (out.parent / RECORDS if out else _HOME) / "cache"
    # Every run calls its model `04_pretrain/model`, so the last name alone would clash.
    parts = path.resolve().parts[1:][-3:] if path.exists() else path.parts
    scored = [*(task.name for task in loaded), *(f"text-{label}" for label in text)]
    out = out or _HOME / _folder_name(parts) / _folder_name(scored)
    with publishing_scores(out, [model, *files, *chain(*text.values()), save, cache]) as folder:
        if text:
            _score_text(model, text, settings, text_words, opened, device, folder / "loss.csv")
        if loaded:
            scoring = Scoring(model, settings, seed, device, opened, save, cache, force)
            table, predictions = scoring.score(loaded, files)
            write_scores(folder, table, predictions, with_examples)
            prefixes = [prefix for tokens in opened for prefix in tokens.prefixes]
            given = {"model": path.resolve() if path.exists() else model, "tasks": list(tasks)}
            record = {**given, "seed": seed, **settings.model_dump(), "bins": prefixes}
            write_json(folder / "downstream.json", {"format_version": 1, **public(record)})
            for name, rows in score_table(table).groupby("Test", sort=False):
                shown = rows.loc[:, (rows != "").any()].drop(columns=["Test", "Texts"])
                say(f"\n{name}: % (95% interval)\n{shown.to_string(index=False)}")
            say(f"\n{conclusion(table)}")
    if not opened:
        say("Name the model's bins with --bins to search them for these texts.")
    say(f"Wrote {out / ('report.html' if loaded else 'loss.csv')}.")


def _folder_name(parts: Sequence[str]) -> str:
    name = re.sub(r"[^\w-]+", "-", "-".join(parts)).encode()
    ending = f"-{fingerprint_value(parts)[:8]}" if len(name) > _NAME_BYTES else ""
    return name[:_NAME_BYTES].decode(errors="ignore") + ending


def _score_text(
    model: str,
    text: Mapping[str, list[str]],
    settings: DownstreamSettings,
    words: int,
    bins: list[Tokens],
    device: str,
    out: Path,
) -> None:
    reading = settings.model_dump(include={"encoding", "file_format"})
    texts = read_samples(text, ReadOptions(text_key=settings.text_key or "text", **reading), words)
    table = held_out_loss(model, texts, max_length=settings.max_length, device=device, bins=bins)
    write_csv(out, table)
    for row in table.itertuples():
        ends = f" ({row.loss_low:.3f} to {row.loss_high:.3f})" if row.documents != 1 else ""
        say(
            f"{row.text}: held-out loss {row.loss:.3f}{ends} nats, and {row.accuracy:.1%} right, "
            f"at {row.masked_tokens:,} masked tokens."
        )
    say("The loss compares only models that share a tokenizer.")
