"""Train each method on one task, and collect what it predicts for every test."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import pairwise_distances_argmin

from nawah_lib.evaluate import finetune
from nawah_lib.evaluate.cache import Cache, Identity
from nawah_lib.evaluate.calibration import Calibration, calibrate
from nawah_lib.evaluate.encoder import Backbone, Encoder
from nawah_lib.evaluate.finetune import FEW_LAYERS, Classifier, MeanClassifier
from nawah_lib.evaluate.kinds import PAIR, Array
from nawah_lib.evaluate.linear import PROBE_GRID, TFIDF_C, Linear, fit_probe, fit_sparse, fit_tfidf
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.saved import MEAN_LAYOUTS, check_stock, stock_classifier
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Indices, Task
from nawah_lib.runs.code import current_code
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.training.models import VECTORS_KEY
from nawah_lib.verdicts import untrained_runs

Model = Callable[[Indices], Array]  # Some examples -> the logits of their units
Answers = dict[str, dict[str, list[Any]]]  # Test -> `prediction` and `confidence` of each example
Result = tuple[Answers, str]  # And the settings that the run chose
_SEARCH_ROWS = 4000  # C is a prior on the weights, so the best one changes little with more rows.
_CHECKED_ROWS, _SIMILARITY_ROWS = 1000, 256
_SIMILAR = 0.9  # After 80 steps on masked tokens alone, the cosine is 0.8.
_PACKAGES = ("numpy", "scipy", "scikit-learn", "torch", "transformers", "tokenizers")
# These settings only pick the runs, or act through the examples.
_NOT_OF_A_RUN = {"methods", "seeds", "tests", "retrieval", "search_tokens", *TaskOptions.names()}


class Run(NamedTuple):
    """One method, trained on one source with one seed."""

    method: str
    source: str
    seed: int

    @property
    def trained(self) -> bool:
        """Whether its encoder has the pretrained weights."""
        return not self.method.endswith("_untrained")


@dataclass
class Methods:
    """The methods for one task and one backbone. No test label reaches any of them."""

    task: Task
    backbone: Backbone
    settings: DownstreamSettings
    seed: int  # The first
    saving: bool = False
    cache: Cache | None = None

    def __post_init__(self) -> None:
        self.kind, self.classes = self.task.kind, len(self.task.labels)
        self.texts = [row.text for row in self.task.rows]
        self.columns = len(self.task.rows[0].columns)  # 1, or 2 for pairs; 0 for tagged words
        self.targets = self.kind.targets(self.task.answers, self.classes)
        self.starts = np.cumsum([0, *(len(self.kind.units(text)) for text in self.texts)])
        self._encoded: tuple[bool, int, int | None] | None = None  # Whose features are held
        self._rates: dict[tuple[str, str], float] = {}
        self._depth = getattr(self.backbone.config, "num_hidden_layers", 0)
        asked = self.settings.layers
        self._probed_layers = asked if asked and not 0 < self._depth <= asked else None
        if self._probed_layers and not self.backbone.can_drop_layers:
            raise InputError(
                f"{self.backbone.name}: this model cannot be truncated to {asked} layers, as only "
                "a stock BERT, RoBERTa or one of their kin can. Leave layers out."
            )
        tuning = any(name.startswith("finetune") for name in self.names())
        self.head = self.choose_head() if tuning else ""

    # Which runs there are

    def names(self) -> list[str]:
        """Name the methods that run."""
        names = self.settings.method_names
        apart = self.task.joint and len(self.task.taught()) > 1 and "tfidf" in names
        return [*names, "tfidf_apart"] if apart else names

    def runs(self) -> list[Run]:
        """List the runs, with those that share an encoder together."""
        names, seeds = self.names(), self.settings.seeds
        plan = [(name, self.seed) for name in names if not name.startswith(("probe", "finetune"))]
        for suffix, count in (("", seeds), ("_untrained", untrained_runs(seeds))):
            own = [name for name in (f"probe{suffix}", f"finetune{suffix}") if name in names]
            plan += [(name, self.seed + i) for i in range(count) for name in own]
        return [Run(name, source, seed) for name, seed in plan for source in self.task.sources()]

    def layers(self, run: Run) -> int | None:
        """Return how many layers a run's encoder keeps; None for all."""
        if run.method.startswith("finetune") and not self.settings.layers:
            return self._useful_layers
        return self._probed_layers if run.method.startswith(("probe", "finetune")) else None

    @cached_property
    def _useful_layers(self) -> int | None:
        backbone, depth = self.backbone, self._depth
        # Only the mean of one text's states is looked at, which must be all that the head reads.
        by_mean = self.head == "mean" and self.columns == 1
        small = backbone.can_drop_layers and backbone.width <= finetune.NARROW
        if not (by_mean and small and depth > FEW_LAYERS):
            return None
        train = np.concatenate([self.task.training(one).train for one in self.task.sources()])
        rows = [self.tokens[i] for i in train[:: 1 + len(train) // _SIMILARITY_ROWS]]
        if (cosine := backbone.similarity(FEW_LAYERS, rows)) < _SIMILAR:
            return None
        say(
            f"Fine-tuning keeps {FEW_LAYERS} of the {depth} layers, whose text vectors have a "
            f"cosine of {cosine:.2f} to the whole model's. Set layers to {depth} to keep all."
        )
        return FEW_LAYERS

    # What a run depends on

    def identity(self, run: Run) -> Identity:
        """Return all that a run's result depends on."""
        identity = {**run._asdict(), **self._examples_and_code}
        if run.method.startswith(("probe", "finetune")):
            identity |= self.settings.model_dump(exclude=_NOT_OF_A_RUN)
            identity |= {"first seed": self.seed, "head": self.head, "layers": self.layers(run)}
            identity |= self.backbone.identity(run.trained)
        return identity

    @cached_property
    def _examples_and_code(self) -> Identity:
        splits = {
            name: [part.tolist() for part in (e.train, e.dev, e.test, e.groups)]
            for name, e in self.task.languages.items()
        }
        data = [self.kind.name, self.texts, self.task.labels, self.task.answers, splits]
        versions = {package: version(package) for package in _PACKAGES}
        return {
            "input examples": fingerprint_value(data),
            "input library": current_code()["library"],
            **versions,
        }

    def _cached(self, run: Run, what: str, compute: Callable[[Run], Any]) -> Any:
        if not self.cache:
            return compute(run)
        return self.cache.get({**self.identity(run), "holds": what}, partial(compute, run))

    def result(self, run: Run) -> Result:
        """Return a run's answers, from the cache if it has them."""
        return self._cached(run, "answers", self._compute)

    def _compute(self, run: Run) -> Result:
        if run.method == "majority":
            return self._majority(run.source), ""
        if run.method == "tfidf_apart":
            return self._tfidf_apart(run)
        if run.method.startswith("finetune"):
            return self.fine_tuned(run)[0]
        examples = self.task.training(run.source)
        if run.method == "tfidf":
            train = [self.texts[i] for i in examples.train]
            features, c = self.kind.sparse(fit_tfidf, train)(self.texts), TFIDF_C
            linear = self._fit(fit_sparse, features, examples.train, c)
        else:
            features, (linear, c) = self._features(run), self._probe(run)
        model = self._on_features(linear, features)
        return self._answers(run.source, model, self._calibrate(model, examples.dev)), f"C={c:g}"

    # From logits to answers

    def _units(self, chosen: Indices) -> Indices:
        """Return the numbers of some examples' units."""
        own = (np.arange(self.starts[i], self.starts[i + 1]) for i in chosen)
        return np.concatenate([chosen[:0], *own])

    def _by_example(self, values: Array, chosen: Indices) -> list[Array]:
        return np.split(values, np.cumsum(np.diff(self.starts)[chosen])[:-1])

    def _written(self, decided: Array, chosen: Indices) -> list[str]:
        labels = np.array(self.task.labels, object)
        return [self.kind.write(own, labels) for own in self._by_example(decided, chosen)]

    def _validate(self, model: Model, held: Indices) -> tuple[float, float]:
        return self.kind.validation_score(model(held), self.targets[self._units(held)])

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

    # Baselines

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

    def _tfidf_apart(self, run: Run) -> Result:
        """Give each test to its language's model, or else to that which saw most of its words."""
        models = {
            name: self._compute(Run("tfidf", name, run.seed))[0] for name in self.task.taught()
        }
        words = {
            name: {word for i in self.task.languages[name].train for word in self.texts[i].split()}
            for name in models
        }
        answers = {}
        for target, examples in self.task.targets(run.source):
            tested = [word for i in examples.test for word in self.texts[i].split()]
            fit = {
                name: (name == target, sum(word in words[name] for word in tested))
                for name in models
                if target in models[name]
            }
            answers[target] = models[max(fit, key=fit.__getitem__)][target]
        return answers, f"C={TFIDF_C:g}"

    # Probes

    def _fit(self, fit: Callable[..., Linear], features: Any, chosen: Indices, c: float) -> Linear:
        units = self._units(chosen)
        return fit(features[units], self.targets[units], self.classes, c)

    def _on_features(self, linear: Linear, features: Any) -> Model:
        return lambda chosen: linear(features[self._units(chosen)])

    def _features(self, run: Run) -> Array:
        """Return the frozen encoder's vector of each unit. Only the last encoder's are held."""
        layers = self.layers(run)
        if self._encoded != (key := (run.trained, 0 if run.trained else run.seed, layers)):
            self._vectors = self.vectors(self.backbone.build(run.trained, run.seed, layers))
            self._probes: dict[tuple[str, int], tuple[Linear, float]] = {}
            self._encoded = key
        return self._vectors

    def _probe(self, run: Run) -> tuple[Linear, float]:
        """Return the probe of a run's encoder, and the C that did best on held-out examples."""
        features, examples = self._features(run), self.task.training(run.source)
        if (run.source, run.seed) not in self._probes:
            kept, held = examples.selection(run.seed)
            kept = np.random.default_rng(run.seed).permutation(kept)
            enough = 1 + np.diff(self.starts)[kept].cumsum().searchsorted(_SEARCH_ROWS)

            def score(c: float) -> tuple[float, float]:
                linear = self._fit(fit_probe, features, np.sort(kept[:enough]), c)
                return self._validate(self._on_features(linear, features), held)

            c = max(PROBE_GRID, key=score) if len(held) else PROBE_GRID[len(PROBE_GRID) // 2]
            probe = self._fit(fit_probe, features, examples.train, c)
            self._probes[run.source, run.seed] = probe, c
        return self._probes[run.source, run.seed]

    # Fine-tunes

    def fine_tuned(self, run: Run, saved: bool = False) -> tuple[Result, Classifier, Calibration]:
        """Fine-tune a classifier. One that is `saved` is calibrated even with no dev split."""
        examples, rate = self.task.training(run.source), self._learning_rate(run)
        train = partial(self._fine_tune, run, learning_rate=rate)
        classifier, chosen = train(examples.train), f"lr={rate:g} head={self.head}"
        if isinstance(classifier, MeanClassifier) and self._is_below_probe(classifier, run):
            train = partial(self._initial, run)
            classifier, chosen = train(examples.train), "kept the probe, which did better"
        model = partial(self.logits, classifier)
        calibration = self._calibrate(model, examples.dev)
        if saved and not len(examples.dev):
            # A second model spares the saved one the loss of a fifth of its examples.
            kept, held = examples.selection(run.seed)
            on = "a held-out part of training, with a model trained on the rest"
            calibration = self._calibrate(partial(self.logits, train(kept)), held, on)
        return (self._answers(run.source, model, calibration), chosen), classifier, calibration

    def _is_below_probe(self, classifier: Classifier, run: Run) -> bool:
        """Tell whether a fine-tune is worse than its probe on dev or, with no dev, on training."""
        examples = self.task.training(run.source)
        some = np.random.default_rng(run.seed).permutation(examples.train)[:_CHECKED_ROWS]
        held = examples.dev if len(examples.dev) else some
        probe = self._on_features(self._probe(run)[0], self._features(run))
        before, after = (
            self._validate(one, held) for one in (probe, partial(self.logits, classifier))
        )
        return after[0] < before[0]

    def _learning_rate(self, run: Run) -> float:
        """Return the rate that does best on held-out examples with the first seed."""
        rates = self.settings.learning_rates or [
            finetune.default_learning_rate(self.backbone.width)
        ]
        kept, held = self.task.training(run.source).selection(self.seed)
        if len(rates) == 1 or not len(held):
            return rates[0]

        def search(first: Run) -> float:
            def score(rate: float) -> tuple[float, float]:
                return self._validate(
                    partial(self.logits, self._fine_tune(first, kept, rate)), held
                )

            return max(rates, key=score)

        if (key := (run.method, run.source)) not in self._rates:
            self._rates[key] = self._cached(run._replace(seed=self.seed), "learning rate", search)
        return self._rates[key]

    def _initial(self, run: Run, chosen: Indices) -> Classifier:
        """Return the classifier that fine-tuning on the `chosen` examples starts from."""

        def probe() -> Linear:
            whole, c = self._probe(run)
            if len(chosen) == len(self.task.training(run.source).train):
                return whole
            return self._fit(fit_probe, self._features(run), chosen, c)

        encoder = self.backbone.build(run.trained, run.seed, self.layers(run))
        return self.classifier(encoder, probe, run.seed).to(self.backbone.device).eval()

    def _fine_tune(self, run: Run, chosen: Indices, learning_rate: float) -> Classifier:
        model, (rows, labels) = self._initial(run, chosen), self.examples(chosen)
        has_vectors = run.trained and getattr(self.backbone.config, VECTORS_KEY, False)
        finetune.fine_tune(
            model,
            self.backbone,
            rows,
            labels,
            texts=[self.texts[i] for i in chosen] if self.columns == 1 else None,
            loss=self.kind.loss,
            learning_rate=learning_rate,
            piece_boost=finetune.piece_boost(len(rows), has_vectors),
            seed=run.seed,
            **self.settings.model_dump(include={"noise", "batch_size", "epochs", "max_minutes"}),
        )
        return model

    # How a text meets the encoder. Tagging has its own.

    def choose_head(self) -> str:
        """Return the head to fine-tune, having checked that it can be built and saved."""
        head, kind = self.settings.head, self.backbone.config.model_type
        if self.saving or head == "stock":
            check_stock(self.backbone)
        if self.saving and head == "mean" and kind not in MEAN_LAYOUTS:
            say(
                f"A stock {kind} classifier cannot take the mean of its tokens, so its own head is "
                "fine-tuned. Give the head `stock` to a model compared with it."
            )
            return "stock"
        return head

    @cached_property
    def tokens(self) -> Any:
        """Each example's ids."""
        pairs = [tuple(text.split(PAIR)) for text in self.texts] if self.columns == 2 else None
        return self.backbone.tokenize(pairs or self.texts, self.task.name)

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


class RetrievalMethods(Methods):
    """Nothing is trained: a sentence's answer is its nearest in the other language, by cosine."""

    def names(self) -> list[str]:
        # Whoever asks for a fine-tune wants the encoder scored.
        asked = (name.replace("finetune", "probe") for name in self.settings.method_names)
        return [name for name in dict.fromkeys(asked) if name != "majority"]

    def vectors(self, encoder: Encoder) -> Array:
        return self.backbone.apply(encoder.mean, self.tokens, f"{self.task.name}, encoding")

    def _compute(self, run: Run) -> Result:
        if run.method == "tfidf":
            pieces = TfidfVectorizer(
                analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True, strip_accents="unicode"
            )
            vectors = pieces.fit_transform(self.texts)
        else:
            vectors = self._features(run)
        queries, answers = vectors[self.task.languages[run.source].test], {}
        for name, examples in self.task.targets(run.source):
            nearest = pairwise_distances_argmin(queries, vectors[examples.test], metric="cosine")
            found = examples.test[nearest]
            answers[name] = {"prediction": self._written(self.targets[found], found)}
        return answers, ""
