"""Train each method on one task, and collect what it predicts for every test."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from nawah_lib.evaluate import baselines, finetune
from nawah_lib.evaluate.cache import cached
from nawah_lib.evaluate.calibration import Calibration
from nawah_lib.evaluate.encoder import Backbone, each_token, text_vectors
from nawah_lib.evaluate.entities import SCHEME_KEY
from nawah_lib.evaluate.finetune import FEW_LAYERS, Classifier, LinearClassifier
from nawah_lib.evaluate.kinds import Array
from nawah_lib.evaluate.linear import PROBE_GRID, TFIDF_C, Linear, fit_probe
from nawah_lib.evaluate.long_texts import TaskWindows
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.saved import MEAN_LAYOUTS, check_stock, stock_classifier
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Indices, Task
from nawah_lib.evaluate.units import Answers, Units, is_clearly_above, ranges
from nawah_lib.evaluate.windows import Windowing
from nawah_lib.runs.code import current_code
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.training.models import VECTORS_KEY
from nawah_lib.verdicts import untrained_runs

Result = tuple[Answers, str]  # And the settings that the run chose
_SEARCH_ROWS = 4000  # C is a prior on the weights, so the best one changes little with more rows.
_SIMILARITY_ROWS = 256
_SIMILAR = 0.9  # After 80 steps on masked tokens alone, the cosine is 0.8.
_PACKAGES = ("numpy", "scipy", "scikit-learn", "torch", "transformers", "tokenizers")
# These settings only pick the runs, or act through the examples.
_NOT_OF_A_RUN = {"methods", "shots", "seeds", "tests", "retrieval", "search_tokens"}
_NOT_OF_A_RUN |= {*TaskOptions.names()}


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
        self.kind, self.units = self.task.kind, Units(self.task)
        self.windows = TaskWindows(self.units, self.backbone, self.saving)
        self.columns = len(self.task.rows[0].columns)  # 1, or 2 for pairs; 0 for tagged words
        self.pool = each_token if self.kind.tags else text_vectors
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
        # Layers that add nothing to a text's vector add little to its label, and take the time.
        by_mean = self.head == "mean" and self.columns == 1
        small = backbone.can_drop_layers and backbone.width <= finetune.NARROW
        if asked or not (by_mean and small and depth > FEW_LAYERS):
            return {}
        train = np.concatenate([self.task.training(one).train for one in self.task.sources()])
        some = self.windows.of(train[:: 1 + len(train) // _SIMILARITY_ROWS])
        both = (backbone.apply(backbone.vectors(layers=n), some) for n in (None, FEW_LAYERS))
        whole, short = (torch.from_numpy(vectors - vectors.mean(axis=0)) for vectors in both)
        if torch.cosine_similarity(whole, short).mean() < _SIMILAR:
            return {}
        say(f"Fine-tuning keeps {FEW_LAYERS} layers. Set layers to {depth} to keep all.")
        return {"finetune": FEW_LAYERS}

    def layers(self, run: Run) -> int | None:
        """Return how many layers a run's encoder keeps; None for all."""
        return self._layers.get(run.method.removesuffix("_untrained"))

    def facts(self, run: Run) -> dict[str, Any]:
        """Return the columns of downstream.csv that describe a run."""
        return {"layers": self.layers(run)}

    # Results, and what they depend on

    def identity(self, run: Run) -> dict[str, Any]:
        """Return all that a run's result depends on, but for the versions of the code."""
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
        data = [self.kind.name, self.units.texts, self.task.labels, self.task.answers, splits]
        return {"input examples": fingerprint_value(data)}

    @cached_property
    def _tokens_digest(self) -> str:
        return fingerprint_value([w.ids for w in self.windows.of(np.arange(len(self.task.rows)))])

    def _cached(self, run: Run, what: str, compute: Callable[[], Any]) -> Any:
        if not self.cache:
            return compute()
        # A cache is of one version of the code, while a saved classifier is kept under any.
        code = {"input library": current_code()["library"]} | {x: version(x) for x in _PACKAGES}
        return cached(self.cache, {**self.identity(run), **code, "holds": what}, compute)

    def result(self, run: Run) -> Result:
        """Return a run's answers, from the cache if it has them."""
        return self._cached(run, "answers", partial(self._compute, run))

    def _compute(self, run: Run) -> Result:
        units, source = self.units, run.source
        if self.kind.name == "retrieval":
            vectors = self._features(run) if run.encodes else None
            return baselines.retrieve(units, source, vectors), ""
        if run.method == "majority":
            return baselines.majority(units, source), ""
        if run.method == "tfidf":
            return baselines.tfidf(units, source), f"C={TFIDF_C:g}"
        if run.method == "tfidf_apart":
            each = {one: self.result(Run("tfidf", one, run.seed))[0] for one in self.task.taught()}
            return baselines.by_language(units, source, each), f"C={TFIDF_C:g}"
        if run.method.startswith("finetune"):
            return self.fine_tuned(run)[0]
        (head, c), states = self._probe_of(run), self._encoded(*self._frozen(run))

        def logits(chosen: Indices) -> Array:
            return head(states[ranges(self.windows.starts, chosen)])

        how, dev = self.windows.choose(logits, source, run.seed), self.task.training(source).dev
        calibration = self.windows.calibrate(logits, how, source, dev)
        model = self.windows.combining(logits, how, calibration.temperature)
        return units.answers(source, model, calibration), f"C={c:g}"

    # Probes

    def _frozen(self, run: Run) -> tuple[bool, int, int | None, bool]:
        """Return the arguments of `_encode` for a run's probe, or the head that it starts with."""
        # A word table neither compares two texts nor sees a word's context.
        has_own = self.backbone.has_modules and self.columns == 1
        vectors = self.kind.name == "retrieval" or (has_own and run.method.startswith("probe"))
        return run.trained, 0 if run.trained else run.seed, self.layers(run), vectors

    def _encode(self, trained: bool, seed: int, layers: int | None, vectors: bool) -> Array:
        """Return the text vector of each window, or else what a fine-tune's head would read."""
        build = self.backbone.vectors if vectors else partial(self.backbone.build, pool=self.pool)
        everything = np.arange(len(self.windows.tokens))
        return self.windows.through(build(trained, seed, layers))(everything)

    def _features(self, run: Run) -> Array:
        return self.windows.means(self._encoded(*self._frozen(run)))

    def _fit(self, features: Array, chosen: Indices, c: float) -> Linear:
        own = self.units.of(chosen)
        return fit_probe(features[own], self.units.targets[own], self.units.classes, c)

    def _probe_of(self, run: Run) -> tuple[Linear, float]:
        probe = run._replace(method=run.method.replace("finetune", "probe"))
        return self._probe(probe if self._frozen(probe) == self._frozen(run) else run)

    def _fit_probe(self, run: Run) -> tuple[Linear, float]:
        """Return the probe of a run's encoder, and the C that did best on held-out examples."""
        features, examples = self._features(run), self.task.training(run.source)
        kept, held = examples.selection(run.seed)
        kept = np.random.default_rng(run.seed).permutation(kept)
        enough = 1 + np.diff(self.units.starts)[kept].cumsum().searchsorted(_SEARCH_ROWS)

        def score(c: float) -> tuple[float, float]:
            head = self._fit(features, np.sort(kept[:enough]), c)
            return self.units.validate(lambda some: head(features[self.units.of(some)]), held)

        c = max(PROBE_GRID, key=score) if len(held) else PROBE_GRID[len(PROBE_GRID) // 2]
        return self._fit(features, examples.train, c), c

    # Fine-tunes

    def fine_tuned(
        self, run: Run, saved: bool = False
    ) -> tuple[Result, Classifier, Calibration, Windowing]:
        """Fine-tune a classifier. One that is `saved` is calibrated even with no dev split."""
        source, windows, examples = run.source, self.windows, self.task.training(run.source)
        recipe = self._recipe(run._replace(seed=self.seed))
        chosen = f"lr={recipe.rate:g} head={self.head}"
        if self._noises[1:]:
            chosen += f" noise={recipe.noise:g}"
        if not recipe.rate:
            chosen = "kept the probe, which did better"
        classifier = self._train(run, examples.train, recipe)
        how = windows.choose(logits := windows.through(classifier), source, run.seed)
        if windows.is_long.any():
            chosen += f" windows={how.combine}"
        calibration = windows.calibrate(logits, how, source, examples.dev)
        if saved and not len(examples.dev):
            # A second model spares the saved one the loss of a fifth of its examples.
            kept, held = examples.selection(run.seed)
            on = "a held-out part of training, with a model trained on the rest"
            second = windows.through(self._train(run, kept, recipe))
            calibration = windows.calibrate(second, how, source, held, on)
        model = windows.combining(logits, how, calibration.temperature)
        result = self.units.answers(source, model, calibration), chosen
        return result, classifier, calibration, how

    @property
    def _noises(self) -> list[float]:
        """The strengths of noise to choose from, the usual one first."""
        if self.columns == 2:  # A rule, unlike the text beside it, must be read to the letter.
            return [0.0]
        if self.settings.noise is not None:
            return [self.settings.noise]
        return [1.0] if self.kind.tags else [1.0, 0.0]  # A tagger's noise changes no label.

    def _choose_recipe(self, run: Run) -> Recipe:
        """Return the rate, and then the noise, that do best on held-out examples; or the probe."""
        depth = self.layers(run) or getattr(self.backbone.config, "num_hidden_layers", 12)
        usual = finetune.default_learning_rate(self.backbone.width, depth, self.columns == 2)
        noise, *others = self._noises
        recipes = [Recipe(rate, noise) for rate in self.settings.learning_rates or [usual]]
        kept, held = self.task.training(run.source).selection(run.seed)
        is_free = len(self.task.training(run.source).dev)  # The trial is then the fine-tune.
        if not (recipes[1:] or others or is_free) or not len(held):
            return recipes[0]

        def tried(recipe: Recipe) -> tuple[tuple[float, float], Recipe, Classifier]:
            classifier = self._train(run, kept, recipe)
            logits = self.windows.through(classifier)
            return self.windows.score(logits, run.source, run.seed, held), recipe, classifier

        def choose() -> Recipe:
            (score, _), best, classifier = max(map(tried, recipes), key=lambda trial: trial[0])
            # Noise also helps with spellings that dev lacks, so it stays unless it clearly harms.
            if others and is_clearly_above(1.0, score, len(held)):
                trial = tried(best._replace(noise=others[0]))
                if is_clearly_above(trial[0][0], score, len(held)):
                    (score, _), best, classifier = trial
            if self.head != "stock" and (trial := tried(Recipe(0.0, 0.0)))[0][0] > score:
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
                head = self._fit(self._features(run), chosen, c)
            model = LinearClassifier(encoder, head)
        if self.kind.tags:
            setattr(model.body.config, SCHEME_KEY, self.units.scheme._asdict())
        model.to(self.backbone.device).eval()
        if recipe.rate:
            finetune.fine_tune(
                model,
                self.backbone,
                [self.windows.tokens[i] for i in chosen],
                self.units.targets[self.units.of(chosen)],
                self.settings.replace(noise=recipe.noise),
                texts=[self.units.texts[i] for i in chosen],
                how=self.windows.usual,
                entity_tags=self.task.labels if self.kind.name == "entities" else (),
                learning_rate=recipe.rate,
                has_vectors=run.trained and getattr(self.backbone.config, VECTORS_KEY, False),
                seed=run.seed,
            )
        return model
