"""Label texts and files with a saved or an exported classifier. An exported one needs no torch."""

import codecs
import csv
import importlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.corpus.formats import FORMATS, extension
from nawah_lib.corpus.read import Record
from nawah_lib.corpus.streams import open_source
from nawah_lib.evaluate import calibration
from nawah_lib.evaluate.kinds import SEVERAL
from nawah_lib.evaluate.rows import text_columns, unlabelled_rows
from nawah_lib.evaluate.tagger import tag
from nawah_lib.evaluate.windows import (
    WINDOWS_KEY,
    Array,
    Splitter,
    Text,
    Windowing,
    in_batches,
    is_classifier,
    upgrade_tokenizer,
)
from nawah_lib.runs.csvfile import guard, quoting
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.publish import finish_publishing, publishing_file

EXPORT_KEY = "nawah_export"  # In an exported model's config.json
FORMAT_VERSION = 1
ANSWERS = ["prediction", "confidence", "rejected", "best_label", "windows"]
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CHUNK, _CHUNK_CHARACTERS = 512, 2**22  # Rows are held until they are so many, or so long.


def require(package: str) -> Any:
    """Import a package of the `onnx` extra."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise InputError(f"ONNX needs {package}. Run `pip install onnx onnxruntime`.") from None


@dataclass
class Predictor:
    """A model, whether torch or onnxruntime runs it."""

    name: str
    config: dict[str, Any]
    tokenizer: Any
    pad_id: int
    max_length: int
    run: Callable[[dict[str, Array]], Array]  # One padded batch
    batch_size: int = 16

    def __post_init__(self) -> None:
        self.truncated = 0  # Texts so far whose end was not read
        self.splitter = cache(partial(Splitter, self.tokenizer, self.pad_id))

    def windowing(self, pair: bool) -> Windowing:
        """Return how the model reads long texts. A classifier that does not say truncates."""
        if WINDOWS_KEY in self.config:
            return Windowing(**self.config[WINDOWS_KEY])
        how = Windowing.fitting(self.max_length - self.splitter(pair).marks)
        return replace(how, combine="first") if is_classifier(self.config) else how

    @property
    def multi_label(self) -> bool:
        """Whether a text may have several labels."""
        return self.config.get("problem_type") == "multi_label_classification"

    def _read(self, texts: Sequence[Text]) -> tuple[Array, Array]:
        pair = not isinstance(texts[0], str)
        run = partial(in_batches, self.run, self.pad_id, self.batch_size)
        splitter, how = self.splitter(pair), self.windowing(pair)
        found = splitter.read(texts, how, run)
        if splitter.truncated and not self.truncated:
            warn(
                f"{self.name}: was trained without windows, so it reads only the first "
                f"{how.longest} tokens of a text. Save it again with `nawah evaluate --save`."
            )
        self.truncated = splitter.truncated
        return found

    def outputs(self, texts: Sequence[Text]) -> Array:
        """Return a classifier's logits, or an encoder's vectors, for texts or pairs of them."""
        if self.tags:
            raise InputError(f"{self.name}: a tagger has no output for a whole text. Use predict.")
        return self._read([texts] if isinstance(texts, str) else texts)[0]

    def predict(self, texts: Sequence[Any]) -> pd.DataFrame:
        """Return each text's label, the confidence in it, whether it is rejected, and its windows.

        A rejected text has no `prediction`, only a `best_label`; a blank one has neither. Several
        labels are joined by `|`. A tagger's are joined by spaces, and it also gives `entities`.
        """
        labels, texts = self.labels(), [texts] if isinstance(texts, str) else list(texts)
        pairs = self.config.get("nawah_pair", False)
        if any(isinstance(text, str) == pairs for text in texts):
            kind, keys = ("pairs", "and pair_key") if pairs else ("single texts", "alone")
            raise InputError(f"{self.name}: labels {kind}. For a file, set text_key {keys}.")
        if self.tags:
            rows = [tag(t, labels, self.splitter(False), self.max_length, self.run) for t in texts]
            return pd.DataFrame(rows, columns=self.columns)
        filled = np.array([bool(("".join(t) if pairs else t).strip()) for t in texts], bool)
        logits, windows = np.zeros((len(texts), len(labels))), np.zeros(len(texts), np.int64)
        if filled.any():
            logits[filled], windows[filled] = self._read([*compress(texts, filled)])
        threshold = self.config.get(calibration.CALIBRATION_KEY, {}).get("threshold", 0.0)
        # The weights hold the temperature already.
        confidence, rejected = calibration.Calibration(1, threshold, self.multi_label).judge(logits)
        best = labels[logits.argmax(axis=1)]
        if self.multi_label:
            best = np.array([SEVERAL.join(labels[row > 0]) for row in logits], object)
        best, rejected = np.where(filled, best, ""), rejected | ~filled
        columns = np.where(rejected, "", best), confidence * filled, rejected, best, windows
        return pd.DataFrame(dict(zip(ANSWERS, columns, strict=True)))

    def labels(self) -> Any:
        """Return the labels in the order of the logits."""
        names = self.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        known = self._architecture.endswith("ForSequenceClassification") or self.tags
        if not known or len(names) < 2:
            raise InputError(
                f"{self.name}: this {self._architecture} does not label whole texts or their "
                "words. Name a classifier that `nawah evaluate --save` wrote."
            )
        if self.tags and not getattr(self.tokenizer, "is_fast", True):
            raise InputError(f"{self.name}: tagging needs a tokenizer.json. Save one.")
        return np.array([names[str(number)] for number in range(len(names))], object)

    @property
    def _architecture(self) -> str:
        return (self.config.get("architectures") or ["model"])[0]

    @property
    def tags(self) -> bool:
        """Whether it labels each word."""
        return self._architecture.endswith("ForTokenClassification")

    @property
    def columns(self) -> list[str]:
        """The columns that `predict` gives."""
        return [*ANSWERS, "entities"] if self.tags else ANSWERS


def predictor_of(name: str, saved: Any) -> Predictor:
    """Return the predictor of a `SavedModel`."""
    config, pad_id = json.loads(saved.config.to_json_string()), saved.tokenizer.pad_token_id
    return Predictor(name, config, saved.tokenizer, pad_id, saved.max_length, saved.run)


def load_predictor(model: str | os.PathLike[str], threads: int = 0) -> Predictor:
    """Open a saved model, or a folder that `export_model` wrote; that one on so many `threads`."""
    name, folder = os.fspath(model), Path(model)
    finish_publishing(folder)
    if (folder / "model.onnx").is_file() and not (folder / "model.safetensors").exists():
        predictor = _load_exported(folder, threads)
    else:
        from nawah_lib.evaluate.saved import SavedModel

        predictor = predictor_of(name, SavedModel(name))
    newest = {EXPORT_KEY: FORMAT_VERSION, calibration.CALIBRATION_KEY: calibration.FORMAT_VERSION}
    if any(predictor.config.get(key, {}).get("format_version", 1) > newest[key] for key in newest):
        raise InputError(f"{name}: a later Nawah wrote it. Upgrade Nawah.")
    return predictor


def _load_exported(folder: Path, threads: int) -> Predictor:
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # A thread that spins while it waits starves the others on a busy machine.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        int8 = config[EXPORT_KEY]["int8"]
        tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
        pad_id, length = tokenizer.padding["pad_id"], tokenizer.truncation["max_length"]
        session = runtime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    except Exception as error:  # Each of these libraries raises its own.
        raise InputError(f"{folder}: is no whole export ({error}). Run `nawah export`.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    upgrade_tokenizer(tokenizer, config)
    inputs = [one.name for one in session.get_inputs()]

    def run(batch: dict[str, Array]) -> Array:
        return session.run(None, {name: batch[name] for name in inputs})[0]

    # In int8 a batch's activations share a scale, so a text's neighbours would sway its answer.
    return Predictor(str(folder), config, tokenizer, pad_id, length, run, 1 if int8 else 16)


def _texts(rows: Sequence[Record], keys: Sequence[str]) -> list[Text]:
    return [(r.text(keys[0]), r.text(keys[1])) if keys[1:] else r.text(keys[0]) for r in rows]


def read_texts(
    path: str,
    text_key: str = "",
    pair_key: str = "",
    encoding: str = "auto",
    file_format: str = "auto",
) -> list[Text]:
    """Return the texts, or pairs, in a file's first 100,000 rows."""
    rows = list(islice(unlabelled_rows(path, text_key, encoding, file_format), 100_000))
    return _texts(rows, text_columns(path, rows, text_key, pair_key))


def predict_file(
    classifier: str | os.PathLike[str],
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    text_key: str = "",
    pair_key: str = "",
    encoding: str = "auto",
    file_format: str = "auto",
) -> tuple[int, int]:
    """Write a file's rows as CSV with their answers. Return how many, and how many are rejected."""
    path, out = os.fspath(path), Path(out)
    if out.is_symlink() or out.suffix.lower() in (".tsv", ".xlsx", ".json", ".jsonl", ".parquet"):
        raise InputError(f"{out}: the result is a plain CSV file. Name one, such as labelled.csv.")
    rows = partial(unlabelled_rows, path, text_key, encoding, file_format)
    # A first pass finds all the columns, and any broken row before the costly work.
    columns: dict[str, None] = {}
    some, total = [], 0
    for total, record in enumerate(rows(), 1):
        if total <= 100 or record.fields.keys() - columns:
            some.append(record)
            columns |= dict.fromkeys(record.fields)
    chosen = text_columns(path, some, text_key, pair_key)
    layout = FORMATS.get(extension(path), "") if file_format == "auto" else file_format
    # Where the real header has no usual name, a cell such as "review" passes for one.
    if some[0].line > 2 and layout in ("csv", "tsv", "xlsx", "text"):
        warn(
            f"{some[0].place}: the {some[0].line - 2:,} lines above the header {list(columns)} are "
            "left out. If that is no header, set text_key, or give the file one."
        )
    with open_source(path) as source:  # Excel reads a CSV as UTF-8 only if it has the mark.
        marked = layout == "xlsx" or source.head.startswith(_MARKS)
    predictor = load_predictor(classifier)
    predictor.labels()  # Refuses an encoder
    if calibration.CALIBRATION_KEY not in predictor.config:
        warn(
            f"{predictor.name}: is not calibrated, so its confidence is a raw score and only blank "
            "texts are rejected. Save it again with `nawah evaluate --save`."
        )
    say(f"Labelling {' and '.join(map(repr, chosen))} of {path}.")
    header, rejected = list(columns), 0
    for place in (header.index(name) for name in predictor.columns if name in columns):
        while [*header, *predictor.columns].count(header[place]) > 1:
            header[place] = f"input_{header[place]}"
    with (
        publishing_file(out, inputs=[path, *Path(classifier).glob("model.*")]) as new,
        new.open(
            "w", encoding="utf-8-sig" if marked else "utf-8", errors="replace", newline=""
        ) as file,
        Progress("Labelling", total, "rows") as progress,
    ):
        _write_row(file, header + predictor.columns)
        for chunk in _chunks(rows()):
            answers = predictor.predict(_texts(chunk, chosen))
            for record, answer in zip(chunk, answers.itertuples(index=False), strict=True):
                _write_row(file, [*map(record.fields.get, columns), *answer])
            rejected += int(answers.rejected.sum())
            progress.advance(len(chunk))
    if truncated := predictor.truncated:
        say(f"{truncated:,} of {total:,} texts were truncated.")
    return total, rejected


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += sum(len(cell) for cell in record.fields.values() if isinstance(cell, str))
        if len(chunk) == _CHUNK or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _write_row(file: Any, values: Iterable[Any]) -> None:
    cells = list(map(_cell, values))
    csv.writer(file, quoting=quoting(cells)).writerow(cells)


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):  # Parquet may hold text so.
        value = value.decode(errors="backslashreplace")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return guard(value)
