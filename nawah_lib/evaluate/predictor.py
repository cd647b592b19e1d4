"""Run a saved or an exported model on texts. An exported one needs no torch."""

import importlib
import json
import os
import re
from collections.abc import Sequence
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
    is_blank,
    is_classifier,
    upgrade_tokenizer,
)
from nawah_lib.runs.errors import InputError, one_line_if_stopped
from nawah_lib.runs.files import model_location
from nawah_lib.runs.publish import finish_publishing

EXPORT_KEY = "nawah_export"  # In an exported model's config.json
FORMAT_VERSION = 1
FALSE_ALARM_RATE = 0.05
# Tokens of a window, where nothing says how long the training texts were. A guard needs short ones.
_TOPIC, _SENTENCE = 32, 16
_ODDS = 4.0  # A window of a guessed length dilutes the sentence, so it needs less against it.
_NEARLY_ALL = 0.95  # Of harmless texts, the share that the harmless label must get
_HARMFUL = re.compile(  # A label that names a harm, and does not deny it
    r"(?!no|غير|لا|ليس).*(hate|toxic|spam|offens|abus|harm(?!less)|unsafe|inject|مسيء|كراهية)",
    re.IGNORECASE,
)
ANSWERS = ["prediction", "confidence", "rejected", "best_label", "windows"]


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


def answer_table(columns: dict[str, Array]) -> pd.DataFrame:
    """Return `pd.DataFrame(columns)`, whose own checks would take as long as answering a text."""
    header, rows = _header(*columns).view(), pd.RangeIndex(len(columns["prediction"]))
    build = pd.DataFrame._from_arrays  # type: ignore[attr-defined]  # pandas 2 has no public one.
    return build([*columns.values()], header, rows, verify_integrity=False)


@lru_cache(16)
def _header(*names: str) -> pd.Index:
    return pd.Index(names)


@dataclass
class Predictor:
    """A model, whether torch or onnxruntime runs it."""

    name: str
    config: dict[str, Any]
    tokenizer: Any
    pad_id: int
    max_length: int
    run: Run
    batch_size: int = 16
    harmless_label: str = "auto"  # See `load_predictor`.

    def __post_init__(self) -> None:
        self.splitter = cache(partial(Splitter, self.tokenizer, self.pad_id))
        self.windowing = cache(self._windowing)

    def _windowing(self, pair: bool) -> Windowing:
        """Return how the model reads long texts, or long pairs."""
        recorded, name = self.config.get(WINDOWS_KEY), self.harmless_label
        if recorded and name == "auto":
            return Windowing(**recorded)
        whole = Windowing.fitting(self.max_length - self.splitter(pair).marks)

        def way(combine: str, length: int, ordinary: int | None = None) -> Windowing:
            if recorded:
                return replace(Windowing(**recorded), combine=combine, ordinary=ordinary)
            length = min(length, whole.length)
            return Windowing(whole.longest, length, length // 2, combine, ordinary, _ODDS)

        if self.multi_label or self.tags or not is_classifier(self.config) or len(self._names) < 2:
            if name != "auto":
                raise InputError(f"{self.name}: gives a text no one label. Omit harmless_label.")
            return way("max", _TOPIC) if self.multi_label else whole
        labels = list(self.labels())
        if name not in ("auto", "none", *labels):
            raise InputError(f"{self.name}: harmless_label must be none or one of {labels!s:.300}.")
        ordinary = labels.index(name) if name in labels else None
        if name == "auto":
            ordinary = self._find_harmless(whole, pair)
        if ordinary is not None:
            return way("guard", _SENTENCE, ordinary)
        # Of two labels no window can stand out, so the mean would outvote one sentence.
        is_unknown = name == "auto" and len(labels) == 2
        return way("unanimous", _SENTENCE) if is_unknown else way("adaptive", _TOPIC)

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

    @property
    def multi_label(self) -> bool:
        """Whether a text may have several labels."""
        return self.config.get("problem_type") == "multi_label_classification"

    def read(self, texts: Sequence[Text]) -> tuple[Array, Array]:
        """Return the output of each of some texts or pairs, and how many windows it was read in."""
        if self.tags:
            raise InputError(f"{self.name}: a tagger has no output for a whole text. Use predict.")
        how = self.windowing(pair := not isinstance(texts[0], str))
        outputs, windows = self.splitter(pair).read(texts, how, self.run, self.batch_size)
        if how.combine == "unanimous" and (split := np.isnan(outputs[:, 0])).any():
            first, second = self.labels()
            raise InputError(
                f"{self.name}: some parts of the long text {texts[split.argmax()]!r:.60}… are "
                f"{first!r} and others {second!r}, and nothing says whether one part decides. Set "
                "harmless_label (--harmless-label) to the label that must not outvote the other, "
                "as in a guard, or to none for the mean of the parts."
            )
        return outputs, windows

    def outputs(self, texts: Sequence[Text]) -> Array:
        """Return a classifier's logits, or an encoder's vectors, for texts or pairs of them."""
        return self.read([texts] if isinstance(texts, str) else list(texts))[0]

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

        A rejected text has no `prediction`, only a `best_label`; a blank one has neither. Several
        labels are joined by `|`. A tagger's are joined by spaces, and it also gives `entities`.

        `probabilities` adds a column `probability_LABEL` for each label. `flag` adds that label's,
        and `flagged`: whether it passes the label's `operating_point` at `false_alarm_rate`.
        """
        labels, texts = self.labels(), [texts] if isinstance(texts, str) else list(texts)
        pairs = self.config.get("nawah_pair", False)
        filled = np.array([not is_blank(text) for text in texts], bool)
        if any(isinstance(text, str) == pairs for text in compress(texts, filled)):
            kind, keys = ("pairs", "and pair_key") if pairs else ("single texts", "alone")
            raise InputError(f"{self.name}: labels {kind}. For a file, set text_key {keys}.")
        if self.tags:
            if probabilities or flag is not None:
                raise InputError(f"{self.name}: a tagger has no probability for a whole text.")
            scheme = Scheme(**self.config[SCHEME_KEY]) if SCHEME_KEY in self.config else None
            splitter = self.splitter(False)
            texts = [text if has else "" for text, has in zip(texts, filled, strict=True)]
            rows = [tag(t, labels, splitter, self.max_length, self.run, scheme) for t in texts]
            return pd.DataFrame(rows, columns=self.columns)
        logits, windows = np.zeros((len(texts), len(labels))), np.zeros(len(texts), np.int64)
        if filled.any():
            logits[filled], windows[filled] = self.read([*compress(texts, filled)])
        threshold = self.config.get(calibration.CALIBRATION_KEY, {}).get("threshold", 0.0)
        # The weights hold the temperature already.
        fitted = calibration.Calibration(1, threshold, self.multi_label)
        confidence, rejected = fitted.judge(logits)
        best = labels[logits.argmax(axis=1)]
        if self.multi_label:
            best = np.array([SEVERAL.join(labels[row > 0]) for row in logits], object)
        best, rejected = np.where(filled, best, ""), rejected | ~filled
        columns = np.where(rejected, "", best), confidence * filled, rejected, best, windows
        table = dict(zip(ANSWERS, columns, strict=True))
        if probabilities or flag is not None:
            each = np.where(filled, fitted.probabilities(logits).T, np.nan)
            for label, own in zip(labels, each, strict=True):
                if probabilities or label == flag:
                    table[f"probability_{label}"] = own
        if flag is not None:
            cut = self.operating_point(flag, false_alarm_rate)["threshold"]
            table["flagged"] = table[f"probability_{flag}"] > cut
        return answer_table(table)

    def operating_point(self, label: str, false_alarm_rate: float) -> dict[str, float]:
        """Return a label's `threshold` and `recall` at the highest fitted `rate` within this one.

        The rate is the share of texts without the label whose probability passes the threshold.
        All three are of the held-out examples that the classifier was calibrated on.
        """
        if label not in (labels := list(self.labels())):
            raise InputError(
                f"{self.name}: has no label {label!r}. Its labels are {labels!s:.300}."
            )
        if not 0 < false_alarm_rate < 1:
            raise InputError(f"The false-alarm rate is {false_alarm_rate:g}. For 5%, write 0.05.")
        if not (points := self.config.get(calibration.CALIBRATION_KEY, {}).get("operating_points")):
            raise InputError(
                f"{self.name}: has no operating points. `nawah evaluate --save` fits them for a "
                f"classifier of up to {calibration.GUARD_LABELS} labels."
            )
        own = {float(rate): point for rate, point in points[labels.index(label)].items()}
        if not (rate := max((one for one in own if one <= false_alarm_rate), default=0)):
            lowest = f"The lowest fitted rate is {min(own):g}." if own else "None was fitted."
            raise InputError(
                f"{self.name}: has no threshold for {label!r} at {false_alarm_rate:g}. {lowest} "
                "A rate of 1 in N needs N dev texts without the label, and one with it."
            )
        return {"rate": rate, **own[rate]}

    def labels(self) -> Any:
        """Return the labels in the order of the logits."""
        known = self._architecture.endswith("ForSequenceClassification") or self.tags
        if not known or len(self._names) < 2:
            raise InputError(
                f"{self.name}: this {self._architecture} does not label whole texts or their "
                "words. Name a classifier that `nawah evaluate --save` wrote."
            )
        if self.tags and not getattr(self.tokenizer, "is_fast", True):
            raise InputError(f"{self.name}: tagging needs a tokenizer.json. Save one.")
        return np.array([self._names[str(number)] for number in range(len(self._names))], object)

    @property
    def _names(self) -> dict[str, str]:
        return self.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}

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
    if is_classifier(config):  # transformers leaves out its default labels.
        config["id2label"] = {str(i): label for i, label in saved.config.id2label.items()}
    return Predictor(name, config, saved.tokenizer, pad_id, saved.max_length, saved.run)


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
    if (folder / "model.onnx").is_file() and not (folder / "model.safetensors").exists():
        predictor = _load_exported(folder, threads)
    else:
        from nawah_lib.evaluate.saved import SavedModel

        predictor = predictor_of(name, SavedModel(name))
    newest = {EXPORT_KEY: FORMAT_VERSION, calibration.CALIBRATION_KEY: calibration.FORMAT_VERSION}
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
        session = runtime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    except Exception as error:  # Each of these libraries raises its own.
        raise InputError(f"{folder}: is no whole export ({error}). Run `nawah export`.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    upgrade_tokenizer(tokenizer, config)
    inputs, output = [one.name for one in session.get_inputs()], session.get_outputs()[0].name

    def run(batch: dict[str, Array]) -> Array:
        return session.run([output], {name: batch[name] for name in inputs})[0]

    # In int8 a batch's activations share a scale, so a text's neighbours would sway its answer.
    return Predictor(str(folder), config, tokenizer, pad_id, length, run, 1 if alone else 16)
