"""Train each method on one task, and collect what it predicts for every test."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import pairwise_distances_argmin

from nawah_lib.evaluate.calibration import Calibration, calibrate
from nawah_lib.evaluate.encoder import Backbone, Encoder
from nawah_lib.evaluate.finetune import (
    FEW_LAYERS,
    NARROW,
    PIECE_BOOST,
    Classifier,
    MeanClassifier,
    default_learning_rate,
    fine_tune,
    gentle_piece_boost,
)
from nawah_lib.evaluate.kinds import PAIR, Array
from nawah_lib.evaluate.lineage import VECTORS_KEY
from nawah_lib.evaluate.linear import (
    PROBE_GRID,
    TFIDF_GRID,
    Linear,
    fit_probe,
    fit_sparse,
    fit_tfidf,
)
from nawah_lib.evaluate.saved import stock_classifier
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Indices, Task
from nawah_lib.runs.code import current_code
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.file_sets import set_aside
from nawah_lib.runs.files import write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.verdicts import untrained_runs

Model = Callable[[Indices], Array]  # Some examples -> the logits of their units
Answers = dict[str, dict[str, list[Any]]]  # Test -> `prediction` and `confidence` of each example
_SEARCH_ROWS = 4000  # C is a prior on the weights, so the best one changes little with more rows.
_CHECKED_ROWS, _LIKENED_ROWS = 1000, 256
_ALIKE = 0.9  # After 80 steps on masked tokens alone, the cosine is 0.8.


@dataclass(frozen=True)
class Run:
    """One method, trained on one source with one seed."""

    method: str
    source: str
    seed: int
    answers: Answers
    chosen: str = ""
    # Of a run that is to be saved
    classifier: Classifier | None = None
    calibration: Calibration | None = None
    layers: int | None = None  # That the encoder was cut to


@dataclass
class Methods:
    """The methods for one task and one backbone. No test label reaches any of them."""

    task: Task
    backbone: Backbone
    settings: DownstreamSettings
    seed: int  # The first
    saving: bool = False
    cache: Path | None = None

    def __post_init__(self) -> None:
        self.kind, self.classes = self.task.kind, len(self.task.labels)
        self.head: str = self.settings.head
        self.texts = [row.text for row in self.task.rows]
        self.targets = self.kind.targets(self.task.answers, self.classes)
        self.starts = np.cumsum([0, *(len(self.kind.units(text)) for text in self.texts)])
        self._encoder: tuple[bool, int, int | None] | None = (
            None  # Whose features and probes are held
        )
        self._rates: dict[tuple[str, bool], float] = {}
        self._reused = 0
        self._depth = getattr(self.backbone.config, "num_hidden_layers", 0)
        asked = self.settings.layers
        self._probed_layers = asked if asked and not 0 < self._depth <= asked else None
        if self._probed_layers and not self.backbone.can_drop_layers:
            raise InputError(
                f"{self.backbone.name}: this model cannot be cut to {asked} layers, as only a "
                "stock BERT, RoBERTa or one of their kin can. Leave layers out."
            )

    @cached_property
    def layers(self) -> int | None:
        """How many layers the fine-tunes keep, trained or untrained; None for all."""
        backbone, depth = self.backbone, self._depth
        if self.settings.layers:
            return self._probed_layers
        # Only the mean of one text's states is looked at, which must be all that the head reads.
        by_mean = self.head == "mean" and len(self.task.rows[0].columns) == 1
        if not (by_mean and backbone.can_drop_layers and depth > FEW_LAYERS):
            return None
        train = np.concatenate([self.task.training(one).train for one in self.task.sources()])
        rows = [self.tokens[i] for i in train[:: 1 + len(train) // _LIKENED_ROWS]]
        if backbone.width > NARROW or (alike := backbone.likeness(FEW_LAYERS, rows)) < _ALIKE:
            return None
        say(
            f"Fine-tuning keeps {FEW_LAYERS} of the {depth} layers, whose text vectors have a "
            f"cosine of {alike:.2f} to the whole model's. Set layers to {depth} to keep all."
        )
        return FEW_LAYERS

    def runs(self) -> Iterator[Run]:
        """Yield every run as it ends, and show progress."""
        names, sources = self.names(), self.task.sources()
        plan = [(name, self.seed) for name in names if not name.startswith(("probe", "finetune"))]
        seeds = self.settings.seeds
        for suffix, count in (("", seeds), ("_untrained", untrained_runs(seeds))):
            own = [name for name in (f"probe{suffix}", f"finetune{suffix}") if name in names]
            plan += [(name, self.seed + i) for i in range(count) for name in own]
        with Progress(self.task.name, len(plan) * len(sources), "runs") as progress:
            for method, seed in plan:
                for source in sources:
                    run = self._cached(method, source, seed)
                    yield replace(run, layers=self._layers_of(method))
                    progress.advance(note=f"the last was {method} on {source}")
        if self._reused:
            say(f"{self.task.name}: {self._reused} runs of controls were found in {self.cache}.")

    def _layers_of(self, method: str) -> int | None:
        if method.startswith("finetune"):
            return self.layers
        return self._probed_layers if method.startswith("probe") else None

    def names(self) -> list[str]:
        """Name the methods that run."""
        names = self.settings.method_names
        apart = self.task.joint and len(self.task.taught()) > 1 and "tfidf" in names
        return [*names, "tfidf_apart"] if apart else names

    @cached_property
    def _made_from(self) -> str:
        """Fingerprint the data and the code, which all controls depend on."""
        splits = {
            name: [part.tolist() for part in (e.train, e.dev, e.test, e.groups)]
            for name, e in self.task.languages.items()
        }
        packages = ("numpy", "scipy", "scikit-learn", "torch", "transformers", "tokenizers")
        code = [current_code()["library"], *map(version, packages)]
        data = [self.kind.name, self.texts, self.task.labels, self.task.answers, splits]
        return fingerprint_value([code, data])

    def _cached(self, method: str, source: str, seed: int) -> Run:
        """Return a run. One that no pretrained weight enters is made only once."""
        key: list[Any] = []
        if method.startswith("tfidf"):
            key = [method, source, seed]
        elif method.endswith("_untrained") and self.backbone.architecture:
            options = self.settings.model_dump(exclude={"methods", "seeds", "tests", "retrieval"})
            key = [method, source, seed, self.seed, self.backbone.architecture, options]
            key.append(self._layers_of(method))
        if not (key and self.cache):
            return self._run(method, source, seed)
        path = self.cache / "controls" / f"{fingerprint_value([self._made_from, key])}.json"
        with suppress(OSError, ValueError, KeyError, TypeError):  # It is then made again.
            found = json.loads(path.read_bytes())
            if found["fingerprint"] == fingerprint_value(found["run"]):
                self._reused += 1
                return Run(method, source, seed, *found["run"])
        run = self._run(method, source, seed)
        kept = [run.answers, run.chosen]
        with suppress(InputError, OSError):  # Only a short cut is lost.
            if path.exists():
                set_aside(path.parent, path.name, "was changed after Nawah wrote it")
            record = {"format_version": 1, "run": kept, "fingerprint": fingerprint_value(kept)}
            write_json(path, record)
        return run

    def _run(self, method: str, source: str, seed: int) -> Run:
        if method == "majority":
            return Run(method, source, seed, self._majority(source))
        if method == "tfidf_apart":
            return self._tfidf_apart(source, seed)
        examples, trained = self.task.training(source), not method.endswith("_untrained")
        if method.startswith("finetune"):
            return self._tuned_run(method, source, seed, trained)
        if method == "tfidf":
            train = [self.texts[i] for i in examples.train]
            features = self.kind.sparse(fit_tfidf, train)(self.texts)
            c = self._choose_c(fit_sparse, TFIDF_GRID, features, source, seed)
            linear = self._fit(fit_sparse, features, examples.train, c)
        else:
            features = self._features(trained, seed, self._probed_layers)
            linear, c = self._probe(source, trained, seed, self._probed_layers)
        model = partial(self._linear_logits, linear, features)
        answers = self._answers(source, model, self._calibrate(model, examples.dev))
        return Run(method, source, seed, answers, f"C={c:g}")

    def _units(self, chosen: Indices) -> Indices:
        """Return the numbers of some examples' units."""
        own = (np.arange(self.starts[i], self.starts[i + 1]) for i in chosen)
        return np.concatenate([chosen[:0], *own])

    def _by_example(self, values: Array, chosen: Indices) -> list[Array]:
        return np.split(values, np.cumsum(np.diff(self.starts)[chosen])[:-1])

    def _written(self, decided: Array, chosen: Indices) -> list[str]:
        labels = np.array(self.task.labels, object)
        return [self.kind.write(own, labels) for own in self._by_example(decided, chosen)]

    def _calibrate(self, model: Model, dev: Indices, on: str = "the dev split") -> Calibration:
        logits = model(dev) if len(dev) else np.zeros((0, self.classes))
        return calibrate(logits, self.targets[self._units(dev)], on)

    def _answers(self, source: str, model: Model, calibration: Calibration) -> Answers:
        answers: Answers = {}
        for name, examples in self.task.targets(source):
            logits = model(examples.test)
            confidences = self._by_example(calibration.judge(logits)[0], examples.test)
            answers[name] = {
                "prediction": self._written(self.kind.decide(logits), examples.test),
                "confidence": [round(float(own.min()), 6) for own in confidences],
            }
        return answers

    def _majority(self, source: str) -> Answers:
        def units(chosen: Indices) -> list[str]:
            return [unit for i in chosen for unit in self.kind.units(self.texts[i])]

        train = self.task.training(source).train
        values, numbers = np.unique(self.targets[self._units(train)], axis=0, return_inverse=True)
        counts: dict[str, Counter[int]] = defaultdict(Counter)
        for unit, number in sorted(zip(units(train), numbers.ravel().tolist(), strict=True)):
            counts[unit][number] += 1
        commonest = {unit: own.most_common(1)[0][0] for unit, own in counts.items()}
        usual, answers = int(np.bincount(numbers.ravel()).argmax()), {}
        for name, examples in self.task.targets(source):
            decided = values[[commonest.get(unit, usual) for unit in units(examples.test)]]
            answers[name] = {"prediction": self._written(decided, examples.test)}
        return answers

    def _tfidf_apart(self, source: str, seed: int) -> Run:
        """Give each test to its language's model, or else to that which saw most of its words."""
        runs = {name: self._run("tfidf", name, seed) for name in self.task.taught()}
        words = {
            name: {word for i in self.task.languages[name].train for word in self.texts[i].split()}
            for name in runs
        }
        answers = {}
        for target, examples in self.task.targets(source):
            tested = [word for i in examples.test for word in self.texts[i].split()]
            fit = {
                name: (name == target, sum(word in words[name] for word in tested))
                for name, run in runs.items()
                if target in run.answers
            }
            answers[target] = runs[max(fit, key=fit.__getitem__)].answers[target]
        chosen = "; ".join(dict.fromkeys(run.chosen for run in runs.values()))
        return Run("tfidf_apart", source, seed, answers, chosen)

    def _fit(self, fit: Callable[..., Linear], features: Any, chosen: Indices, c: float) -> Linear:
        units = self._units(chosen)
        return fit(features[units], self.targets[units], self.classes, c)

    def _linear_logits(self, linear: Linear, features: Any, chosen: Indices) -> Array:
        return linear(features[self._units(chosen)])

    def _choose(
        self, grid: Sequence[float], train: Callable[[float], Model], held: Indices
    ) -> float:
        """Return the value whose model does best on the `held` examples."""
        if len(grid) == 1 or not len(held):
            return grid[len(grid) // 2]
        truth = self.targets[self._units(held)]
        return max(grid, key=lambda value: self.kind.merit(train(value)(held), truth))

    def _choose_c(
        self,
        fit: Callable[..., Linear],
        grid: Sequence[float],
        features: Any,
        source: str,
        seed: int,
    ) -> float:
        kept, held = self.task.training(source).selection(seed)
        kept = np.random.default_rng(seed).permutation(kept)
        kept = np.sort(kept[: 1 + np.diff(self.starts)[kept].cumsum().searchsorted(_SEARCH_ROWS)])

        def train(c: float) -> Model:
            return partial(self._linear_logits, self._fit(fit, features, kept, c), features)

        return self._choose(grid, train, held)

    def _features(self, trained: bool, seed: int, layers: int | None) -> Array:
        """Return the frozen encoder's vector of each unit. Only the last encoder's are held."""
        if self._encoder != (key := (trained, 0 if trained else seed, layers)):
            self._vectors = self.vectors(self.backbone.build(trained, seed, layers))
            self._probes: dict[tuple[str, int], tuple[Linear, float]] = {}
            self._encoder = key
        return self._vectors

    def _probe(
        self, source: str, trained: bool, seed: int, layers: int | None
    ) -> tuple[Linear, float]:
        features, train = self._features(trained, seed, layers), self.task.training(source).train
        if (source, seed) not in self._probes:
            c = self._choose_c(fit_probe, PROBE_GRID, features, source, seed)
            self._probes[source, seed] = self._fit(fit_probe, features, train, c), c
        return self._probes[source, seed]

    def _tuned_run(self, method: str, source: str, seed: int, trained: bool) -> Run:
        examples = self.task.training(source)
        if (source, trained) not in self._rates:
            self._rates[source, trained] = self._choose_learning_rate(source, trained)
        rate = self._rates[source, trained]
        train = partial(self._fine_tune, source, trained, seed, learning_rate=rate)
        classifier, chosen = train(examples.train), f"lr={rate:g} head={self.head}"
        if isinstance(classifier, MeanClassifier) and self._lost(classifier, source, trained, seed):
            train = partial(self._start, source, trained, seed)
            classifier, chosen = train(examples.train), "kept the probe, which did better"
        model = partial(self.logits, classifier)
        calibration = self._calibrate(model, examples.dev)
        saving = self.saving and trained and seed == self.seed
        if saving and not len(examples.dev):
            # A twin spares the saved model the loss of a fifth of its examples.
            kept, held = examples.selection(seed)
            twin = partial(self.logits, train(kept))
            on = "a held-out part of training, with a model trained on the rest"
            calibration = self._calibrate(twin, held, on)
        answers = self._answers(source, model, calibration)
        run = Run(method, source, seed, answers, chosen)
        return replace(run, classifier=classifier, calibration=calibration) if saving else run

    def _lost(self, classifier: Classifier, source: str, trained: bool, seed: int) -> bool:
        """Tell whether a fine-tune is worse than its probe on dev or, with no dev, on training."""
        examples = self.task.training(source)
        some = np.random.default_rng(seed).permutation(examples.train)[:_CHECKED_ROWS]
        held = examples.dev if len(examples.dev) else some
        own, truth = (trained, seed, self.layers), self.targets[self._units(held)]
        before = self._linear_logits(self._probe(source, *own)[0], self._features(*own), held)
        after = self.logits(classifier, held)
        return self.kind.merit(after, truth)[0] < self.kind.merit(before, truth)[0]

    def _choose_learning_rate(self, source: str, trained: bool) -> float:
        kept, held = self.task.training(source).selection(self.seed)

        def train(rate: float) -> Model:
            return partial(self.logits, self._fine_tune(source, trained, self.seed, kept, rate))

        rates = self.settings.learning_rates or [default_learning_rate(self.backbone.width)]
        return self._choose(rates, train, held) if len(held) else rates[0]

    def _start(self, source: str, trained: bool, seed: int, chosen: Indices) -> Classifier:
        own = trained, seed, self.layers

        def probe() -> Linear:
            whole, c = self._probe(source, *own)
            if len(chosen) == len(self.task.training(source).train):
                return whole
            return self._fit(fit_probe, self._features(*own), chosen, c)

        model = self.classifier(self.backbone.build(*own), probe, seed)
        return model.to(self.backbone.device).eval()

    def _fine_tune(
        self, source: str, trained: bool, seed: int, chosen: Indices, learning_rate: float
    ) -> Classifier:
        model = self._start(source, trained, seed, chosen)
        rows, labels = self.examples(chosen)
        texts = [self.texts[i] for i in chosen]
        has_vectors = trained and getattr(self.backbone.config, VECTORS_KEY, False)
        fine_tune(
            model,
            self.backbone,
            rows,
            labels,
            texts=texts if len(self.task.rows[0].columns) == 1 else None,
            noise=self.settings.noise,
            loss=self.kind.loss,
            learning_rate=learning_rate,
            piece_boost=gentle_piece_boost(len(rows)) if has_vectors else PIECE_BOOST,
            batch_size=self.settings.batch_size,
            epochs=self.settings.epochs,
            max_minutes=self.settings.max_minutes,
            seed=seed,
        )
        return model

    # The rest is how a text meets the encoder. Tagging has its own.

    @cached_property
    def tokens(self) -> Any:
        """Each example's ids."""
        pairs = len(self.task.rows[0].columns) == 2
        texts = [tuple(text.split(PAIR)) for text in self.texts] if pairs else self.texts
        return self.backbone.tokenize(texts, self.task.name)

    def vectors(self, encoder: Encoder) -> Array:
        """Return the vector of each of the task's units."""
        return self.backbone.apply(encoder.vectors, self.tokens, f"{self.task.name}, encoding")

    def classifier(self, encoder: Encoder, probe: Callable[[], Linear], seed: int) -> Classifier:
        """Put a head on an encoder."""
        if self.head == "stock":
            return Classifier(stock_classifier(encoder, self.task.labels, seed))
        return MeanClassifier(encoder, probe())

    def examples(self, chosen: Indices) -> tuple[Any, Any]:
        """Return some examples as the rows and labels of fine-tuning."""
        return [self.tokens[i] for i in chosen], self.targets[chosen]

    def logits(self, classifier: Classifier, chosen: Indices) -> Array:
        """Return the logits of some examples' units."""
        return self.backbone.apply(classifier, [self.tokens[i] for i in chosen])

    def stock(self, classifier: Classifier) -> Classifier:
        """Return a classifier in the form in which it is saved."""
        return classifier


class RetrievalMethods(Methods):
    """Nothing is trained: a sentence's answer is its nearest in the other language, by cosine."""

    def names(self) -> list[str]:
        # Whoever asks for a fine-tune wants the encoder scored.
        asked = (name.replace("finetune", "probe") for name in self.settings.method_names)
        return [name for name in dict.fromkeys(asked) if name != "majority"]

    def vectors(self, encoder: Encoder) -> Array:
        return self.backbone.apply(encoder.mean, self.tokens, f"{self.task.name}, encoding")

    def _run(self, method: str, source: str, seed: int) -> Run:
        if method == "tfidf":
            pieces = TfidfVectorizer(
                analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True, strip_accents="unicode"
            )
            vectors = pieces.fit_transform(self.texts)
        else:
            vectors = self._features(method == "probe", seed, self._probed_layers)
        queries, answers = vectors[self.task.languages[source].test], {}
        for name, examples in self.task.targets(source):
            nearest = pairwise_distances_argmin(queries, vectors[examples.test], metric="cosine")
            found = examples.test[nearest]
            answers[name] = {"prediction": self._written(self.targets[found], found)}
        return Run(method, source, seed, answers)
