"""Run a saved or an exported model on texts. An exported one needs no torch."""

import importlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.evaluate import calibration
from nawah_lib.evaluate.entities import SCHEME_KEY, Scheme
from nawah_lib.evaluate.kinds import SEVERAL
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
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import model_location
from nawah_lib.runs.publish import finish_publishing

EXPORT_KEY = "nawah_export"  # In an exported model's config.json
FORMAT_VERSION = 1
ANSWERS = ["prediction", "confidence", "rejected", "best_label", "windows"]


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

    def vectors(self, texts: str | Sequence[str]) -> Array:
        """Return an encoder's unit vector for each text, which may have any length."""
        if is_classifier(self.config):
            raise InputError(f"{self.name}: a classifier has no text vectors. Name an encoder.")
        found = self.outputs(texts)
        return found / np.linalg.norm(found, axis=1, keepdims=True).clip(min=1e-12)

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
            scheme, splitter = Scheme(**self.config.get(SCHEME_KEY, {})), self.splitter(False)
            rows = [tag(t, labels, splitter, self.max_length, self.run, scheme) for t in texts]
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
    folder = Path(name := model_location(model))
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
        alone = config[EXPORT_KEY].get("shared_scale", config[EXPORT_KEY]["int8"])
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
    return Predictor(str(folder), config, tokenizer, pad_id, length, run, 1 if alone else 16)
