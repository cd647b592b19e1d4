"""Train each method on one task, and collect what it predicts for every test."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import pairwise_distances_argmin

from nawah_lib.evaluate import finetune, linear
from nawah_lib.evaluate.cache import cached
from nawah_lib.evaluate.calibration import Calibration, calibrate
from nawah_lib.evaluate.encoder import Backbone, each_token, text_vectors
from nawah_lib.evaluate.finetune import FEW_LAYERS, Classifier, LinearClassifier
from nawah_lib.evaluate.kinds import PAIR, Array
from nawah_lib.evaluate.linear import PROBE_GRID, TFIDF_C, Linear
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.saved import MEAN_LAYOUTS, check_stock, stock_classifier
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Indices, Task
from nawah_lib.evaluate.windows import Window, Windowing, fragments
from nawah_lib.runs.code import current_code
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.tokenizer.folder import warn_of_unknown
from nawah_lib.training.models import VECTORS_KEY, mean_pool
from nawah_lib.verdicts import untrained_runs

Model = Callable[
    [Indices], Array
]  # Some examples -> the logits of their units, or of their windows
Answers = dict[str, dict[str, list[Any]]]  # Test -> `prediction` and `confidence` of each example
Result = tuple[Answers, str]  # And the settings that the run chose
_POOLING = {"tagging": each_token, "entities": each_token, "retrieval": mean_pool}
_SEARCH_ROWS = 4000  # C is a prior on the weights, so the best one changes little with more rows.
_CHECKED_ROWS, _SIMILARITY_ROWS = 1000, 256
_FRAGMENTS = 300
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

    @property
    def encodes(self) -> bool:
        """Whether it has an encoder."""
        return self.method.startswith(("probe", "finetune"))


class Recipe(NamedTuple):
    """What a fine-tune chooses on held-out examples."""

    rate: float
    noise: float


def _ranges(starts: Indices, chosen: Indices) -> Indices:
    return np.concatenate([chosen[:0], *(np.arange(starts[i], starts[i + 1]) for i in chosen)])


def _is_clearly_above(score: float, usual: float, count: int) -> bool:
    """Tell whether a score on so many examples beats the usual choice's by a standard error."""
    return score - usual > (usual * (1 - usual) / count) ** 0.5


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
        self.texts = [row.text for row in self.task.rows]
        self.columns = len(self.task.rows[0].columns)  # 1, or 2 for pairs; 0 for tagged words
        self.targets = self.kind.targets(self.task.answers, self.classes)
        self.starts = np.cumsum([0, *(len(self.kind.units(text)) for text in self.texts)])
        self.pool = _POOLING.get(self.kind.name, text_vectors)
        self.head = self._choose_head() if any("finetune" in n for n in self._names()) else ""
        self._layers = self._choose_layers()
        # What runs share is computed once. Only the last encoder's features are held.
        self._encoded = lru_cache(1)(self._encode)
        self._probe, self._recipe = cache(self._fit_probe), cache(self._choose_recipe)
        self._winner: dict[Any, Classifier] = {}  # Of the last choice of a recipe
        self._model_identity = cache(self.backbone.identity)

    # The plan

    def _names(self) -> list[str]:
        names = self.settings.method_names
        if self.kind.name == "retrieval":  # Whoever asks for a fine-tune wants the encoder scored.
            return [name.replace("finetune", "probe") for name in names if name != "majority"]
        apart = self.task.joint and len(self.task.taught()) > 1 and "tfidf" in names
        return [*names, "tfidf_apart"] if apart else names

    def runs(self) -> list[Run]:
        """List the runs, with those that share an encoder together."""
        names, seeds = self._names(), self.settings.seeds
        plan = [(name, self.seed) for name in names if not name.startswith(("probe", "finetune"))]
        for suffix, count in (("", seeds), ("_untrained", untrained_runs(seeds))):
            own = [name for name in (f"probe{suffix}", f"finetune{suffix}") if name in names]
            plan += [(name, self.seed + i) for i in range(count) for name in own]
        return [Run(name, source, seed) for name, seed in plan for source in self.task.sources()]

    def _choose_head(self) -> str:
        """Return the head to fine-tune, having checked that it can be built and saved."""
        head = "linear" if self.kind.tags else self.settings.head
        if self.saving or head == "stock":
            check_stock(self.backbone, self.kind.tags)
        if self.saving and head == "mean" and self.backbone.config.model_type not in MEAN_LAYOUTS:
            say("This architecture cannot be saved with the head `mean`, so it gets `stock`.")
            return "stock"
        return head

    def _choose_layers(self) -> dict[str, int]:
        """Return how many layers probes and fine-tunes keep, if not all."""
        backbone, asked = self.backbone, self.settings.layers
        depth = getattr(backbone.config, "num_hidden_layers", 0)
        if asked and not 0 < depth <= asked:
            if not backbone.can_drop_layers:
                raise InputError(
                    f"{backbone.name}: this model cannot be truncated to {asked} layers, as only "
                    "a stock BERT, RoBERTa or one of their kin can. Leave layers out."
                )
            return {"probe": asked, "finetune": asked}
        # Only the mean of one text's states is looked at, which must be all that the head reads.
        by_mean = self.head == "mean" and self.columns == 1
        small = backbone.can_drop_layers and backbone.width <= finetune.NARROW
        if asked or not (by_mean and small and depth > FEW_LAYERS):
            return {}
        train = np.concatenate([self.task.training(one).train for one in self.task.sources()])
        some = self._windows(train[:: 1 + len(train) // _SIMILARITY_ROWS])
        both = (backbone.apply(backbone.build(layers=n), some) for n in (None, FEW_LAYERS))
        whole, short = (torch.from_numpy(vectors - vectors.mean(axis=0)) for vectors in both)
        if torch.cosine_similarity(whole, short).mean() < _SIMILAR:
            return {}
        say(f"Fine-tuning keeps {FEW_LAYERS} layers. Set layers to {depth} to keep all.")
        return {"finetune": FEW_LAYERS}

    def layers(self, run: Run) -> int | None:
        """Return how many layers a run's encoder keeps; None for all."""
        return self._layers.get(run.method.removesuffix("_untrained"))

    # Results, and what they depend on

    def identity(self, run: Run) -> dict[str, Any]:
        """Return all that a run's result depends on."""
        identity = {**run._asdict(), **self._task_identity}
        if run.encodes:
            identity |= self.settings.model_dump(exclude=_NOT_OF_A_RUN)
            identity |= {"first seed": self.seed, "head": self.head, "layers": self.layers(run)}
            identity |= {"input tokens": self._tokens_digest, **self._model_identity(run.trained)}
        return identity

    @cached_property
    def _task_identity(self) -> dict[str, str]:
        splits = {
            name: [part.tolist() for part in (e.train, e.dev, e.test, e.groups)]
            for name, e in self.task.languages.items()
        }
        data = [self.kind.name, self.texts, self.task.labels, self.task.answers, splits]
        return {
            "input examples": fingerprint_value(data),
            "input library": current_code()["library"],
            **{package: version(package) for package in _PACKAGES},
        }

    @cached_property
    def _tokens_digest(self) -> str:
        return fingerprint_value([w.ids for own in self._tokens[: len(self.texts)] for w in own])

    def _cached(self, run: Run, what: str, compute: Callable[[], Any]) -> Any:
        if not self.cache:
            return compute()
        return cached(self.cache, {**self.identity(run), "holds": what}, compute)

    def result(self, run: Run) -> Result:
        """Return a run's answers, from the cache if it has them."""
        return self._cached(run, "answers", partial(self._compute, run))

    def _compute(self, run: Run) -> Result:
        if self.kind.name == "retrieval":
            return self._retrieve(run), ""
        if run.method == "majority":
            return self._majority(run.source), ""
        if run.method == "tfidf_apart":
            return self._tfidf_apart(run), f"C={TFIDF_C:g}"
        if run.method.startswith("finetune"):
            return self.fine_tuned(run)[0]
        examples = self.task.training(run.source)
        if run.method == "tfidf":
            train = [self.texts[i] for i in examples.train]
            features, c = linear.tfidf_features(self.kind, train, self.texts), TFIDF_C
            head = self._fit(linear.fit_sparse, features, examples.train, c)
            model = self._on_features(head, features)
            calibration = self._calibrate(model, examples.dev)
        else:
            windows, c = self._on_probe(run), self._probe_of(run)[1]
            how = self._choose_windowing(windows, run)
            calibration = self._calibrate(self._combining(windows, how), examples.dev)
            model = self._combining(windows, how, calibration.temperature)
        return self._answers(run.source, model, calibration), f"C={c:g}"

    # From examples to their units and windows, and from logits to answers

    def _units(self, chosen: Indices) -> Indices:
        return _ranges(self.starts, chosen)

    @cached_property
    def _inputs(self) -> Sequence[Any]:
        return [tuple(text.split(PAIR)) for text in self.texts] if self.columns == 2 else self.texts

    @cached_property
    def _windowing(self) -> Windowing:
        """Windows that are as long as the training texts, and the usual way to combine them."""
        splitter = self.backbone.splitter(self.columns == 2)
        train = (self._inputs[i] for own in self.task.languages.values() for i in own.train)
        lengths = [] if self.kind.tags else [list(map(len, own)) for own in splitter.sides(train)]
        how = Windowing.fitting(self.backbone.max_length - splitter.marks, lengths)
        return replace(how, combine="max" if self.kind.name == "multilabel" else "surest")

    @cached_property
    def _tokens(self) -> list[list[Window]]:
        """Each example's windows and then, if long texts are expected, each source's fragments."""
        tokens = self.backbone.windows(self._inputs, self.kind.tags, self._windowing)
        ids = np.concatenate([window.ids for own in tokens for window in own])
        unknown = float(np.mean(ids == self.backbone.tokenizer.unk_token_id))
        warn_of_unknown(f"{self.backbone.name} on {self.task.name}", unknown)
        if self.kind.name == "single" and (self.saving or max(map(len, tokens)) > 1):
            for source in self.task.sources():
                parts = fragments([self.texts[i] for i in self._fragmented(source)])
                tokens.append([own[0] for own in self.backbone.windows(parts, how=self._windowing)])
        return tokens

    def _fragmented(self, source: str) -> Indices:
        train = self.task.training(source).train
        return np.random.default_rng(0).permutation(train)[:_FRAGMENTS]

    @cached_property
    def _outputs(self) -> Indices:
        """Where each of `_tokens` starts among the encoder's outputs."""
        return self.starts if self.kind.tags else np.cumsum([0, *map(len, self._tokens)])

    @cached_property
    def _is_long(self) -> Array:
        """Whether each example has several outputs for its one unit."""
        return np.diff(self._outputs)[: len(self.texts)] > np.diff(self.starts)

    def _combining(self, windows: Model, how: Windowing, temperature: float = 1.0) -> Model:
        """Return the model of whole texts. It combines calibrated logits, as a saved one does."""

        def model(chosen: Indices) -> Array:
            if not self._is_long[chosen].any():
                return windows(chosen)
            ends = np.cumsum(np.diff(self._outputs)[chosen])[:-1]
            parts = np.split(windows(chosen) / temperature, ends)
            return temperature * np.stack(list(map(how.combined, parts)))

        return model

    def _choose_windowing(self, windows: Model, run: Run) -> Windowing:
        """Let one window decide, unless another way is clearly better on long held-out texts."""
        how, held = self._windowing, self._checked(run)
        if len(self._tokens) > len(self.texts):
            logits = windows(np.array([len(self.texts) + self.task.sources().index(run.source)]))
            how = how.with_ordinary(logits, self.targets[self._fragmented(run.source)])
        if not len(long := held[self._is_long[held]]):
            return how
        logits, ways = windows(long), [how, replace(how, ordinary=None)]
        ways.append(replace(how, ordinary=None, combine="mean"))
        scores = [self._validate(self._combining(lambda _: logits, way), long)[0] for way in ways]
        best = int(np.argmax(scores))
        return ways[best] if _is_clearly_above(scores[best], scores[0], len(long)) else how

    def _checked(self, run: Run) -> Indices:
        """Return the dev split or, if there is none, some training examples."""
        examples = self.task.training(run.source)
        some = np.random.default_rng(run.seed).permutation(examples.train)[:_CHECKED_ROWS]
        return examples.dev if len(examples.dev) else some

    def _windows(self, chosen: Indices) -> list[Window]:
        return [window for i in chosen for window in self._tokens[i]]

    def _on_windows(self, model: Any) -> Model:
        return lambda chosen: self.backbone.apply(model, self._windows(chosen))

    def _on_features(self, head: Linear, features: Any) -> Model:
        return lambda chosen: head(features[self._units(chosen)])

    def _by_example(self, values: Array, chosen: Indices) -> list[Array]:
        return np.split(values, np.cumsum(np.diff(self.starts)[chosen])[:-1])

    def _written(self, decided: Array, chosen: Indices) -> dict[str, list[Any]]:
        labels, examples = np.array(self.task.labels, object), self._by_example(decided, chosen)
        return {"prediction": [self.kind.write(own, labels) for own in examples]}

    def _validate(self, model: Model, held: Indices) -> tuple[float, float]:
        return self.kind.validation_score(model(held), self.targets[self._units(held)])

    def _calibrate(self, model: Model, dev: Indices, on: str = "the dev split") -> Calibration:
        logits = model(dev) if len(dev) else np.zeros((0, self.classes))
        return calibrate(logits, self.targets[self._units(dev)], on)

    def _answers(self, source: str, model: Model, calibration: Calibration) -> Answers:
        answers = {}
        for name, examples in self.task.targets(source):
            logits = model(examples.test)
            confidences = self._by_example(calibration.judge(logits)[0], examples.test)
            answers[name] = self._written(self.kind.decide(logits), examples.test)
            answers[name]["confidence"] = [round(float(own.min()), 6) for own in confidences]
        return answers

    # Methods that fit no model of their own

    def _majority(self, source: str) -> Answers:
        def units(chosen: Indices) -> list[str]:
            return [unit for i in chosen for unit in self.kind.units(self.texts[i])]

        train, seen = self.task.training(source).train, defaultdict(list)
        values, numbers = np.unique(self.targets[self._units(train)], axis=0, return_inverse=True)
        for unit, number in zip(units(train), numbers.ravel(), strict=True):
            seen[unit].append(number)
        commonest = {unit: np.bincount(own).argmax() for unit, own in seen.items()}
        usual = np.bincount(numbers.ravel()).argmax()
        return {
            name: self._written(values[[commonest.get(u, usual) for u in units(e.test)]], e.test)
            for name, e in self.task.targets(source)
        }

    def _tfidf_apart(self, run: Run) -> Answers:
        """Give each test to its language's model, or else to that which saw most of its words."""

        def words(chosen: Indices) -> list[str]:
            return [word for i in chosen for word in self.texts[i].split()]

        models = {name: self.result(Run("tfidf", name, run.seed))[0] for name in self.task.taught()}
        seen, answers = {name: set(words(self.task.languages[name].train)) for name in models}, {}
        for target, examples in self.task.targets(run.source):
            fit = {
                name: (name == target, sum(word in seen[name] for word in words(examples.test)))
                for name in models
                if target in models[name]
            }
            answers[target] = models[max(fit, key=fit.__getitem__)][target]
        return answers

    def _retrieve(self, run: Run) -> Answers:
        """Answer each sentence with its nearest in the other language, by cosine."""
        pieces = TfidfVectorizer(
            analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True, strip_accents="unicode"
        )
        vectors = self._features(run) if run.encodes else pieces.fit_transform(self.texts)
        queries, answers = vectors[self.task.languages[run.source].test], {}
        for name, examples in self.task.targets(run.source):
            nearest = pairwise_distances_argmin(queries, vectors[examples.test], metric="cosine")
            found = examples.test[nearest]
            answers[name] = self._written(self.targets[found], found)
        return answers

    # Probes

    def _fit(self, fit: Callable[..., Linear], features: Any, chosen: Indices, c: float) -> Linear:
        units = self._units(chosen)
        return fit(features[units], self.targets[units], self.classes, c)

    def _encode(self, trained: bool, seed: int, layers: int | None) -> Array:
        encoder = self.backbone.build(trained, seed, layers, self.pool)
        return self._on_windows(encoder)(np.arange(len(self._tokens)))

    def _states(self, run: Run) -> Array:
        """Return the frozen encoder's vector of each window, or of each tagged word."""
        return self._encoded(run.trained, 0 if run.trained else run.seed, self.layers(run))

    def _features(self, run: Run) -> Array:
        """Return the frozen encoder's vector of each unit: for a text, the mean of its windows'."""
        states, starts = self._states(run), self._outputs[: len(self.texts) + 1]
        if not self._is_long.any():
            return states[: starts[-1]]
        sums = np.add.reduceat(states[: starts[-1]], starts[:-1])
        return sums / np.diff(starts).astype(sums.dtype)[:, None]

    def _on_probe(self, run: Run) -> Model:
        head, states = self._probe_of(run)[0], self._states(run)
        return lambda chosen: head(states[_ranges(self._outputs, chosen)])

    def _probe_of(self, run: Run) -> tuple[Linear, float]:
        # A fine-tune that keeps the probe's layers has the probe's encoder.
        probe = run._replace(method=run.method.replace("finetune", "probe"))
        return self._probe(probe if self.layers(probe) == self.layers(run) else run)

    def _fit_probe(self, run: Run) -> tuple[Linear, float]:
        """Return the probe of a run's encoder, and the C that did best on held-out examples."""
        features, examples = self._features(run), self.task.training(run.source)
        kept, held = examples.selection(run.seed)
        kept = np.random.default_rng(run.seed).permutation(kept)
        enough = 1 + np.diff(self.starts)[kept].cumsum().searchsorted(_SEARCH_ROWS)

        def score(c: float) -> tuple[float, float]:
            head = self._fit(linear.fit_probe, features, np.sort(kept[:enough]), c)
            return self._validate(self._on_features(head, features), held)

        c = max(PROBE_GRID, key=score) if len(held) else PROBE_GRID[len(PROBE_GRID) // 2]
        return self._fit(linear.fit_probe, features, examples.train, c), c

    # Fine-tunes

    def fine_tuned(
        self, run: Run, saved: bool = False
    ) -> tuple[Result, Classifier, Calibration, Windowing]:
        """Fine-tune a classifier. One that is `saved` is calibrated even with no dev split."""
        examples, recipe = (
            self.task.training(run.source),
            self._recipe(run._replace(seed=self.seed)),
        )
        chosen = f"lr={recipe.rate:g} head={self.head}"
        if self._noises[1:]:
            chosen += f" noise={recipe.noise:g}"
        classifier, held = self._train(run, examples.train, recipe), self._checked(run)
        if self.head != "stock":
            tuned = self._score(self._on_windows(classifier), run, held)
            if tuned[0] < self._score(self._on_probe(run), run, held)[0]:
                recipe, chosen = Recipe(0.0, 0.0), "kept the probe, which did better"
                classifier = self._train(run, examples.train, recipe)
        how = self._choose_windowing(windows := self._on_windows(classifier), run)
        if self._is_long.any():
            chosen += f" windows={how.combine}"
        calibration = self._calibrate(self._combining(windows, how), examples.dev)
        if saved and not len(examples.dev):
            # A second model spares the saved one the loss of a fifth of its examples.
            kept, held = examples.selection(run.seed)
            on = "a held-out part of training, with a model trained on the rest"
            second = self._combining(self._on_windows(self._train(run, kept, recipe)), how)
            calibration = self._calibrate(second, held, on)
        model = self._combining(windows, how, calibration.temperature)
        return (self._answers(run.source, model, calibration), chosen), classifier, calibration, how

    def _score(self, windows: Model, run: Run, held: Indices) -> tuple[float, float]:
        long = self._is_long[held].any()
        how = self._choose_windowing(windows, run) if long else self._windowing
        return self._validate(self._combining(windows, how), held)

    @property
    def _noises(self) -> list[float]:
        """The strengths of noise to choose from, the usual one first."""
        if self.columns != 1:
            return [0.0]
        return [1.0, 0.0] if self.settings.noise is None else [self.settings.noise]

    def _choose_recipe(self, run: Run) -> Recipe:
        """Return the learning rate, and then the noise, that do best on held-out examples."""
        usual = finetune.default_learning_rate(self.backbone.width)
        noise, *others = self._noises
        recipes = [Recipe(rate, noise) for rate in self.settings.learning_rates or [usual]]
        kept, held = self.task.training(run.source).selection(run.seed)
        if not (recipes[1:] or others) or not len(held):
            return recipes[0]

        def tried(recipe: Recipe) -> tuple[tuple[float, float], Recipe, Classifier]:
            classifier = self._train(run, kept, recipe)
            return self._score(self._on_windows(classifier), run, held), recipe, classifier

        def choose() -> Recipe:
            (score, _), best, classifier = max(map(tried, recipes), key=lambda trial: trial[0])
            # Noise also helps with spellings that dev lacks, so it stays unless it clearly harms.
            if others and _is_clearly_above(1.0, score, len(held)):
                trial = tried(best._replace(noise=others[0]))
                if _is_clearly_above(trial[0][0], score, len(held)):
                    _, best, classifier = trial
            self._winner = {(run, len(kept), best): classifier}
            return best

        return Recipe(*self._cached(run, "recipe", choose))

    def _train(self, run: Run, chosen: Indices, recipe: Recipe) -> Classifier:
        """Put a head on a run's encoder, and fine-tune both. At a rate of 0 it is the probe."""
        if model := self._winner.pop((run, len(chosen), recipe), None):
            return model
        encoder = self.backbone.build(run.trained, run.seed, self.layers(run), self.pool)
        if self.head == "stock":
            model = Classifier(stock_classifier(encoder.model, self.task.labels, run.seed))
        else:
            head, c = self._probe_of(run)
            if len(chosen) < len(self.task.training(run.source).train):
                head = self._fit(linear.fit_probe, self._features(run), chosen, c)
            model = LinearClassifier(encoder, head)
        model.to(self.backbone.device).eval()
        if recipe.rate:
            finetune.fine_tune(
                model,
                self.backbone,
                [self._tokens[i] for i in chosen],
                self.targets[self._units(chosen)],
                self.settings.replace(noise=recipe.noise),
                texts=[self.texts[i] for i in chosen],
                how=self._windowing,
                learning_rate=recipe.rate,
                has_vectors=run.trained and getattr(self.backbone.config, VECTORS_KEY, False),
                seed=run.seed,
            )
        return model
