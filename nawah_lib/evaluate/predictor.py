"""Run a saved or an exported model on texts. An exported one needs no torch."""

import importlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.evaluate import calibration
from nawah_lib.evaluate.calibration import CALIBRATION_KEY, GUARD_LABELS, Calibration
from nawah_lib.evaluate.entities import SCHEME_KEY, Scheme
from nawah_lib.evaluate.kinds import SEVERAL
from nawah_lib.evaluate.tagger import tag
from nawah_lib.evaluate.windows import (
    WINDOWS_KEY,
    Array,
    Run,
    Splitter,
    Text,
    Windowing,
    as_texts,
    is_blank,
    is_classifier,
    upgrade_tokenizer,
)
from nawah_lib.runs.errors import InputError, one_line_if_stopped
from nawah_lib.runs.files import model_location
from nawah_lib.runs.publish import finish_publishing

EXPORT_KEY = "nawah_export"  # In an exported model's config.json
FORMAT_VERSION = 1
ONNX_FILE = "model.onnx"
FALSE_ALARM_RATE = 0.05
# Tokens of a window, where nothing says how long the training texts were. A guard needs short ones.
_TOPIC, _SENTENCE = 32, 16
_ODDS = 4.0  # A window of a guessed length dilutes the sentence, so it needs less against it.
_NEARLY_ALL = 0.95  # Of harmless texts, the share that the harmless label must get
_HARMFUL = re.compile(  # A label that names a harm, and does not deny it
    r"(?!no|غير|لا|ليس).*(hate|toxic|spam|offens|abus|harm(?!less)|unsafe|inject|مسيء|كراهية)",
    re.IGNORECASE,
)


def require(package: str) -> Any:
    """Import a package of the `onnx` extra."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise InputError(f"ONNX needs {package}. Run `pip install onnx onnxruntime`.") from None


def sample_sentences() -> list[str]:
    """Return the embedded sample's passages, each followed by its sentences."""
    passages = documents([file for files in sample_corpora().values() for file in files])
    return [text for whole in passages for text in (whole, *re.split(r"(?<=[.؟?]) ", whole))]


def answer_table(
    best: Array, confidence: Array, rejected: Array, windows: Array, more: Mapping[str, Array]
) -> pd.DataFrame:
    """Return the columns of `predict`, and `more`. A text that was read in no window is blank."""
    best, rejected = np.where(windows, best, ""), rejected | (windows == 0)
    columns = np.where(rejected, "", best), np.where(windows, confidence, 0.0), rejected, best
    header = _header("prediction", "confidence", "rejected", "best_label", "windows", *more).view()
    # The checks of `pd.DataFrame` would take as long as answering a text.
    build = pd.DataFrame._from_arrays  # type: ignore[attr-defined]
    rows = pd.RangeIndex(len(best))
    return build([*columns, windows, *more.values()], header, rows, verify_integrity=False)


@lru_cache(16)
def _header(*names: str) -> pd.Index:
    return pd.Index(names)


@dataclass
class Predictor:
    """A model, whether torch or onnxruntime runs it."""

    name: str
    config: dict[str, Any]
    tokenizer: Tokenizer
    pad_id: int
    max_length: int
    run: Run
    batch_size: int = 16
    harmless_label: str = "auto"  # See `load_predictor`.

    def __post_init__(self) -> None:
        self.splitter = cache(partial(Splitter, self.tokenizer, self.pad_id))
        self.windowing = cache(self._windowing)
        self.architecture = (self.config.get("architectures") or ["model"])[0]
        self.tags = self.architecture.endswith("ForTokenClassification")
        self.multi_label = self.config.get("problem_type") == "multi_label_classification"
        self.pairs: bool = self.config.get("nawah_pair", False)
        self.calibration = self.config.get(CALIBRATION_KEY, {})
        names = self.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        count = len(names) if self.tags or "ForSequence" in self.architecture else 0
        self._labels = np.array([names[str(number)] for number in range(count)], object)

    def labels(self) -> Any:
        """Return the labels in the order of the logits."""
        if len(self._labels) < 2:
            raise InputError(
                f"{self.name}: this {self.architecture} does not label whole texts or their "
                "words. Name a classifier that `nawah evaluate --save` wrote."
            )
        return self._labels

    def _windowing(self, pair: bool) -> Windowing:
        """Return how the model reads long texts, or long pairs."""
        recorded, name = self.config.get(WINDOWS_KEY), self.harmless_label
        labels = [] if self.multi_label or self.tags else list(self._labels)
        if name not in ("auto", "none", *labels):
            raise InputError(f"{self.name}: harmless_label must be none or one of {labels!s:.300}.")
        ordinary = labels.index(name) if name in labels else None
        combine = "max" if self.multi_label else "adaptive" if ordinary is None else "guard"
        if recorded:
            how = Windowing(**recorded)
            return how if name == "auto" else replace(how, combine=combine, ordinary=ordinary)
        how = Windowing.fitting(self.max_length - self.splitter(pair).marks)
        if len(labels) < 2 and not self.multi_label:
            return how
        if name == "auto" and labels:
            if (ordinary := self._find_harmless(how, pair)) is not None:
                combine = "guard"
            elif len(labels) == 2:  # No window can stand out, so the mean would outvote it.
                combine = "unanimous"
        length = min(how.length, _SENTENCE if combine in ("guard", "unanimous") else _TOPIC)
        return Windowing(how.longest, length, length // 2, combine, ordinary, _ODDS)

    def _find_harmless(self, how: Windowing, pair: bool) -> int | None:
        """Return the only label that names no harm, or else, of two, the one of harmless text."""
        labels = self.labels()
        if len(plain := [i for i, label in enumerate(labels) if not _HARMFUL.match(label)]) == 1:
            return plain[0]
        if pair or len(labels) > 2:
            return None
        sentences = sample_sentences()
        logits, _ = self.splitter(pair).read(sentences[:: len(sentences) // 100], how, self.run)
        shares = np.bincount(logits.argmax(axis=1)) / len(logits)
        return int(shares.argmax()) if shares.max() >= _NEARLY_ALL else None

    def read(self, texts: Sequence[Text]) -> tuple[Array, Array]:
        """Return the output of each of some texts or pairs, and how many windows it was read in."""
        if self.tags:
            raise InputError(f"{self.name}: a tagger has no output for a whole text. Use predict.")
        how = self.windowing(pair := not all(isinstance(text, str) for text in texts))
        return self.splitter(pair).read(texts, how, self.run, self.batch_size)

    def outputs(self, texts: Sequence[Text]) -> Array:
        """Return a classifier's logits, or an encoder's vectors, for texts or pairs of them."""
        return self.read(as_texts(texts))[0]

    def vectors(self, texts: str | Sequence[str]) -> Array:
        """Return an encoder's unit vector for each text, which may have any length."""
        if is_classifier(self.config):
            raise InputError(f"{self.name}: a classifier has no text vectors. Name an encoder.")
        found = self.outputs(texts)
        return found / np.linalg.norm(found, axis=1, keepdims=True).clip(min=1e-12)

    def predict(
        self,
        texts: Sequence[Any],
        *,
        probabilities: bool = False,
        flag: str | None = None,
        false_alarm_rate: float = FALSE_ALARM_RATE,
    ) -> pd.DataFrame:
        """Return each text's label, the confidence in it, whether it is rejected, and its windows.

        A rejected text has no `prediction`, only a `best_label`. A blank one has neither, nor has
        one whose windows must agree and do not. Several labels are joined by `|`. A tagger's are
        joined by spaces, and it also gives `entities`.

        `probabilities` adds a column `probability_LABEL` for each label. `flag` adds that label's,
        and `flagged`: whether it passes the label's `operating_point` at `false_alarm_rate`.
        """
        labels, texts = self.labels(), as_texts(texts)
        filled = np.array([not is_blank(text) for text in texts], bool)
        if any(isinstance(text, str) == self.pairs for text in compress(texts, filled)):
            kind, keys = ("pairs", "and pair_key") if self.pairs else ("single texts", "alone")
            raise InputError(f"{self.name}: labels {kind}. For a file, set text_key {keys}.")
        if self.tags:
            if probabilities or flag is not None:
                raise InputError(f"{self.name}: a tagger has no probability for a whole text.")
            return self._tagged(["" if is_blank(text) else text for text in texts])
        logits, windows = np.zeros((len(texts), len(labels))), np.zeros(len(texts), np.int64)
        if filled.any():
            logits[filled], windows[filled] = self.read([*compress(texts, filled)])
        filled &= ~np.isnan(logits[:, 0])  # Its windows disagree.
        logits[~filled] = 0
        # The weights hold the temperature already.
        fitted = Calibration(1, self.calibration.get("threshold", 0.0), self.multi_label)
        best, more = labels[logits.argmax(axis=1)], {}
        if self.multi_label:
            best = np.array([SEVERAL.join(labels[row > 0]) for row in logits], object)
        if probabilities or flag is not None:
            each = np.where(filled, fitted.probabilities(logits).T, np.nan)
            asked = (i for i, label in enumerate(labels) if probabilities or label == flag)
            more = {f"probability_{labels[i]}": each[i] for i in asked}
        if flag is not None:
            threshold = self.operating_point(flag, false_alarm_rate)["threshold"]
            more["flagged"] = more[f"probability_{flag}"] > threshold
        confidence, rejected = fitted.judge(logits)
        best[~filled], confidence[~filled] = "", 0
        return answer_table(best, confidence, rejected | ~filled, windows, more)

    def _tagged(self, texts: Sequence[str]) -> pd.DataFrame:
        scheme = Scheme(**self.config[SCHEME_KEY]) if SCHEME_KEY in self.config else None
        reader = self.labels(), self.splitter(False), self.max_length, self.run, scheme
        rows = np.array([tag(text, *reader) for text in texts], object).reshape(-1, 4)
        best, confidence, windows, entities = rows.T
        more, windows = {"entities": entities}, windows.astype(np.int64)
        return answer_table(best, confidence.astype(float), windows == 0, windows, more)

    def operating_point(self, label: str, false_alarm_rate: float) -> dict[str, float]:
        """Return a label's `threshold` and `recall` at the highest fitted `rate` within this one.

        The rate is the share of texts without the label whose probability passes the threshold.
        All three are of the held-out examples that the classifier was calibrated on.
        """
        if label not in (labels := list(self.labels())):
            raise InputError(f"{self.name}: has no label {label!r}. It has {labels!s:.300}.")
        if not 0 < false_alarm_rate < 1:
            raise InputError(f"The false-alarm rate is {false_alarm_rate:g}. For 5%, write 0.05.")
        if not (points := self.calibration.get("operating_points")):
            raise InputError(
                f"{self.name}: has no operating points. `nawah evaluate --save` fits them for a "
                f"classifier of up to {GUARD_LABELS} labels."
            )
        own = {float(rate): point for rate, point in points[labels.index(label)].items()}
        if not (rate := max((one for one in own if one <= false_alarm_rate), default=0)):
            lowest = f"The lowest fitted rate is {min(own):g}." if own else "None was fitted."
            raise InputError(
                f"{self.name}: has no threshold for {label!r} at {false_alarm_rate:g}. {lowest} "
                "A rate of 1 in N needs N dev texts without the label, and one with it."
            )
        return {"rate": rate, **own[rate]}


def predictor_of(name: str, saved: Any) -> Predictor:
    """Return the predictor of a `SavedModel`."""
    config, pad_id = json.loads(saved.config.to_json_string()), saved.tokenizer.pad_token_id
    if is_classifier(config):  # transformers leaves out its default labels.
        config["id2label"] = {str(i): label for i, label in saved.config.id2label.items()}
    tokenizer = saved.tokenizer.backend_tokenizer
    return Predictor(name, config, tokenizer, pad_id, saved.max_length, saved.run)


@one_line_if_stopped("loading")
def load_predictor(
    model: str | os.PathLike[str], threads: int = 0, harmless_label: str = "auto"
) -> Predictor:
    """Open a saved model, or a folder that `export_model` wrote; that one on so many `threads`.

    `harmless_label` is the label that must not outvote one sentence of a long text, or `none`.
    By default it is the one that the classifier records, or that its labels or answers show.
    """
    folder = Path(name := model_location(model))
    finish_publishing(folder)
    if (folder / ONNX_FILE).is_file() and not (folder / "model.safetensors").exists():
        predictor = _load_exported(folder, threads)
    else:
        from nawah_lib.evaluate.saved import SavedModel

        predictor = predictor_of(name, SavedModel(name))
    newest = {EXPORT_KEY: FORMAT_VERSION, CALIBRATION_KEY: calibration.FORMAT_VERSION}
    if any(predictor.config.get(key, {}).get("format_version", 1) > newest[key] for key in newest):
        raise InputError(f"{name}: a later Nawah wrote it. Upgrade Nawah.")
    return replace(predictor, harmless_label=harmless_label)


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
        session = runtime.InferenceSession(folder / ONNX_FILE, options, ["CPUExecutionProvider"])
    except Exception as error:  # Each of these libraries raises its own.
        raise InputError(f"{folder}: is no whole export ({error}). Run `nawah export`.") from None
    upgrade_tokenizer(tokenizer, config)
    inputs, output = [one.name for one in session.get_inputs()], session.get_outputs()[0].name

    def run(batch: dict[str, Array]) -> Array:
        return session.run([output], {name: batch[name] for name in inputs})[0]

    # In int8 a batch's activations share a scale, so a text's neighbours would sway its answer.
    return Predictor(str(folder), config, tokenizer, pad_id, length, run, 1 if alone else 16)
