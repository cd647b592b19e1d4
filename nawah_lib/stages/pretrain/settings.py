"""The parameters of 04_pretrain, and the refusal of a run that must fail. Torch is not needed."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from nawah_lib.corpus.formats import matches
from nawah_lib.corpus.sample import sample_journeys, sample_tasks
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.ngram.layout import ID_LIMIT
from nawah_lib.pretrain.recipes import DISTIL, RECIPES, Fraction, Recipe, Weight, checked_options
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, Reason
from nawah_lib.runs.identity import RESOLVED
from nawah_lib.runs.machine import GIB, available_memory_gib, require_disk
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.settings import (
    FolderOrName,
    Inputs,
    Location,
    Locations,
    StageSettings,
    as_list,
)
from nawah_lib.stages.defaults import begun_with

Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
MAX_CHUNKS, MAX_STEP_TOKENS = 2**20, 2**26  # In a step; the reference has 128 and 2**18.
TRAINER_STATE = "trainer_state.json"  # In a checkpoint of transformers' Trainer
REFERENCE_HINT = (
    "For the reference recipe, which takes 16 × 8 chunks of 2,048 tokens, use --profile full."
)
_RUNTIME_GIB = 0.5  # Python, torch and transformers
# These can change the stage's outputs but not the model: of files, only the content counts.
_BESIDE_THE_MODEL = ("tasks", "task_options", "bins", "bin_tokens", "tokenizer_dir", "input tasks")
_OF_TABLE = {"word_table", "ballast", "table_steps"}  # Options that only stored runs have
_NEWER = (
    *("recipe_options", "holdout_seed", "teacher", "pairs"),
    *("init_from", "keep_step", "num_heads"),
)


def _by_language(value: Any) -> Any:
    """Let bins that come without a language be named after their files."""
    if isinstance(value, dict):
        return value
    named = {Path(one).stem: one for one in map(str, as_list(value))}
    if len(named) < len(as_list(value)):
        raise ValueError("two bins have the same name. Give a map from language to paths.")
    return named


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Leave the options of a run that began with a word table for `chosen_recipe` to check."""
    return options if options.keys() & _OF_TABLE else checked_options(options)


class PretrainSettings(StageSettings):
    """What to train, on what, for how long and where."""

    stage: ClassVar[str] = "04_pretrain"
    operational: ClassVar[frozenset[str]] = frozenset(
        {"bench", "micro_batch", "grad_accum", "save_steps", "eval_steps"}
        | {"device", "nproc", "compile", "cuda_graphs", "ngram_mapped", "cache_dir"}
    )
    located: ClassVar[frozenset[str]] = frozenset({"bins", "tokenizer_dir", "pairs"})

    bench: Count = Field(
        0, le=10**6, description="Time this many steps of the full-size model, and train nothing"
    )
    recipe: Literal["fast", "reference", "embed"] = Field(
        "fast", description="fast; reference, the published recipe; or embed, for text vectors too"
    )
    teacher: FolderOrName = Field(
        "", description="A sentence encoder to distil, by its name on the Hub or its folder"
    )
    pairs: Locations = Field(
        [], description="Files of translations, with a column for each language, for text vectors"
    )
    init_from: FolderOrName = Field(
        "", description="A masked model to start from, by its name on the Hub or its folder"
    )
    keep_step: bool = Field(
        False,
        description="With a Trainer's checkpoint, also take its place in the stream and schedule",
    )
    cache_dir: Location = Field(
        "", description="Keeps the teacher's vectors, which runs can share; empty for run_dir/cache"
    )
    recipe_options: Annotated[dict[str, Any], AfterValidator(_checked_options)] = Field(
        {}, description="Changes to any field of the recipe, such as mask_rate or weight_decay"
    )
    seq_len: int = Field(128, ge=4, le=2**20, description="Tokens in a chunk")
    chunks_per_step: Positive = Field(
        32, le=MAX_CHUNKS, description="Chunks in a step, over all processes"
    )
    micro_batch: Count = Field(
        0, le=MAX_CHUNKS, description="Chunks in one forward pass; 0 chooses"
    )
    grad_accum: Count = Field(
        0, le=MAX_CHUNKS, description="Micro-batches in a step; 0 follows from micro_batch"
    )
    max_steps: Count = Field(
        80, le=10**8, description="Steps to train; 0 is one pass over the chunks"
    )
    max_minutes: float = Field(
        0.0, ge=0, description="Fit the schedule into this much training time; overrides max_steps"
    )
    learning_rate: float | None = Field(
        None, gt=0, description="AdamW's peak rate, which Muon's follows; None for the recipe's"
    )
    warmup_steps: Count | None = Field(
        None, description="Steps in which the rate rises; None for the recipe's"
    )
    hidden_size: int = Field(
        128, ge=16, description="The model's width; above 64, a multiple of 64"
    )
    num_layers: Positive = Field(8, description="The model's depth")
    num_heads: Positive | None = Field(
        None, description="Attention heads in a layer; None for one in every 64 dimensions"
    )
    holdout_chunks: Count = Field(
        32, description="Chunks for the held-out loss, from documents that are never trained on"
    )
    holdout_seed: int | None = Field(
        None,
        ge=0,
        lt=2**32,
        description="Chooses the held-out chunks, so that seeds can share them; None for seed",
    )
    share: Fraction | dict[str, Weight] | None = Field(
        None, description="The first language's share, or a map of weights; None for equal shares"
    )
    sampling: Literal["auto", "spread", "start"] = Field(
        "auto", description="spread draws on all the text; start is the reference's stream"
    )
    bins: Annotated[dict[str, Locations], BeforeValidator(_by_language)] = Field(
        {},
        description="Language to datasets, shards or raw uint16 files; empty for those of 02_bins",
    )
    bin_tokens: dict[str, Count] = Field(
        {}, description="Language to the number of tokens that its bins must hold"
    )
    tokenizer_dir: Location = Field(
        "", description="The tokenizer that made the bins; empty for that of 01_tokenizer"
    )
    tasks: Locations | None = Field(
        None,
        description="Files of labelled text; None for the sample's journeys, if it is the text",
    )
    task_options: dict[str, Any] = Field(
        {}, description="How tasks are read and scored, such as seeds, epochs or label_key"
    )
    save_steps: Positive = Field(
        250, description="Steps between checkpoints; the last two are kept"
    )
    eval_steps: Count = Field(
        0, description="Steps between held-out evaluations; 0 spreads eight over the run"
    )
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N"
    )
    nproc: Positive = Field(1, le=256, description="Processes on this machine, one for each GPU")
    precision: Literal["auto", "fp32", "bf16"] = Field("auto", description="auto, fp32 or bf16")
    compile: Literal["auto"] | bool = Field(
        "auto", description="True, False, or auto to use torch.compile where it pays"
    )
    cuda_graphs: bool = Field(True, description="Replay a compiled step on a GPU from CUDA graphs")
    ngram_memory: bool = Field(False, description="Train with the hashed n-gram memory of 05_ngram")
    ngram_orders: Annotated[list[Positive], BeforeValidator(as_list)] = Field(
        [2, 3], min_length=1, description="With the memory, the lengths of its n-grams"
    )
    ngram_heads_per_order: Positive = Field(
        4, description="With the memory, the tables for each length"
    )
    ngram_table_rows: Positive = Field(
        65_536, description="With the memory, about how many rows each table has"
    )
    ngram_embedding_dim: Positive = Field(16, description="With the memory, the width of a row")
    ngram_mapped: bool = Field(
        False, description="With the memory, keep its tables in a mapped file"
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        masks, texts = self.chosen_recipe.masked_weight, self.chosen_recipe.text_weight
        start, tokens = Path(self.init_from), self.chunks_per_step * self.seq_len
        twice = [n for n in ("learning_rate", "warmup_steps") if getattr(self, n) is not None]
        twice = [name for name in twice if name in self.recipe_options]
        replaced = start.is_relative_to(self.folder) and not start.name.startswith("checkpoint-")
        taught = "teacher" if self.teacher else "pairs" if self.pairs else ""
        width, weights = self.hidden_size, self.share if isinstance(self.share, dict) else {}
        uneven = width > 64 and width % 64 and not self.num_heads
        for wrong, cause in [
            (uneven, f"hidden_size is {width}. Above 64, use a multiple of 64, or set num_heads"),
            (width % (self.num_heads or 1), f"num_heads does not divide hidden_size, {width}"),
            (weights and not any(weights.values()), "share is all zeros. Raise one weight"),
            (tokens > MAX_STEP_TOKENS, f"chunks_per_step × seq_len is over {MAX_STEP_TOKENS:,}"),
            (twice, f"{' and '.join(twice)} is set in recipe_options as well. Give it once"),
            (taught and self.recipe == "reference", f"{taught} does not go with `reference`"),
            (taught and not texts, f"{taught} has no effect when text_weight is 0"),
            (self.ngram_memory and not masks, "ngram_memory learns nothing if masked_weight is 0"),
            (self.bench and (self.init_from or not masks), "bench times new masked models only"),
            (self.keep_step and self.max_minutes, "keep_step needs max_steps, and not max_minutes"),
            (self.keep_step and not self.init_from, "keep_step needs a Trainer's checkpoint"),
            (replaced, "init_from is the model that this run replaces. Choose another run_dir"),
        ]:
            if wrong:
                raise ValueError(f"Parameter {cause}.")
        self.micro_batch_size(self.processes)
        return self

    @property
    def usual_recipe(self) -> Recipe:
        """The recipe that `recipe_name` names. An earlier release's teacher came without masks."""
        return DISTIL if self.teacher and self.began_with_table else RECIPES[self.recipe_name]

    @property
    def recipe_name(self) -> str:
        """The value of `recipe`, or `embed` if there is a teacher or translations."""
        return "embed" if self.teacher or self.pairs else self.recipe

    @property
    def cache(self) -> Path:
        """Where work that other runs can use is kept."""
        return Path(self.cache_dir or Path(self.run_dir, "cache"))

    @property
    def model_folders(self) -> dict[str, list[Path]]:
        """The teacher and the start, where they are folders and so inputs of the run."""
        named = {"teacher": Path(self.teacher), "init_from": Path(self.init_from)}
        return {name: [path] for name, path in named.items() if path.is_absolute()}

    @property
    def tokenizer_folder(self) -> Path:
        """The folder of the tokenizer that made the bins."""
        return Path(self.tokenizer_dir or Path(self.run_dir, "01_tokenizer", "tokenizer"))

    def named_bins(self) -> dict[str, list[str]]:
        """Return where each language's tokens are: as `bins` says, or else in 02_bins."""
        if self.bins:
            return self.bins
        table = Path(self.run_dir, "02_bins", "bins.csv")
        if not table.is_file():
            raise InputError(f"{table.parent}: no bins there. Run 02_bins first, or set bins.")
        return {name: [str(table.parent / name)] for name in read_csv(table, dtype=str).language}

    def trainer_state(self) -> tuple[int, int]:
        """Return the steps that the Trainer's run in `init_from` had taken, and had planned."""
        path = Path(self.init_from, TRAINER_STATE)
        try:
            state = json.loads(path.read_bytes())
            return int(state["global_step"]), int(state["max_steps"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path}: no step can be read from it ({error!r:.80}). Set init_from to a "
                "Trainer's checkpoint-N folder, or turn keep_step off."
            ) from None

    @property
    def first_step(self) -> int:
        """The number of steps that count as taken before this run."""
        return self.trainer_state()[0] if self.keep_step else 0

    @property
    def chosen_recipe(self) -> Recipe:
        """The usual recipe, with the rate, warm-up and options that are set."""
        recipe = replace(self.usual_recipe, warmup_steps=self.warmup_steps)
        if self.learning_rate is not None:
            recipe = recipe.with_learning_rate(self.learning_rate)
        past = _OF_TABLE if self.recipe_options.keys() & _OF_TABLE and self.began_with_table else ()
        return recipe.with_options({k: v for k, v in self.recipe_options.items() if k not in past})

    @property
    def chosen_sampling(self) -> str:
        """`spread` or `start`. A Trainer's step is a place in the reference's stream."""
        if self.sampling != "auto":
            return self.sampling
        if not self.bench and (begun := begun_with(self)) is not None:
            return begun[RESOLVED].get("sampling", "start")
        return "start" if self.keep_step else "spread"

    @property
    def holds_vectors(self) -> bool:
        """Whether `fast` holds a start's text vectors, as it did not in earlier releases."""
        if not self.init_from or self.keep_step:
            return False
        return (begun := begun_with(self)) is None or begun[RESOLVED].get("holds_vectors", False)

    @property
    def began_with_table(self) -> bool:
        """Whether this run began as a copy of a word table, and so has vectors from its layers."""
        if self.recipe_name != "embed" or self.pairs or (begun := begun_with(self)) is None:
            return False
        return begun[RESOLVED].get("began_with_table", True)

    @property
    def is_on_sample(self) -> bool:
        """Whether the text is the embedded sample."""
        folders = (Path(self.run_dir, name) for name in ("01_tokenizer", "02_bins"))
        stages = filter(None, map(read_manifest, folders))
        return not self.bins and not any(stage.settings.get("corpora") for stage in stages)

    @property
    def has_sample_task(self) -> bool:
        """Whether the sample's task scores the model. Earlier results had it for any text."""
        if self.tasks is not None or self.is_on_sample:
            return self.tasks is None
        made = None if self.force else read_manifest(self.folder)
        return bool(
            made and "sampling" not in made.resolved and not self.differences(made.settings)
        )

    @property
    def task_files(self) -> list[str]:
        """The labelled files or patterns that the model is scored on."""
        return sample_journeys() if self.has_sample_task else self.tasks or []

    @property
    def scoring(self) -> DownstreamSettings:
        """How the tasks are read and scored."""
        try:
            options = DownstreamSettings(**{"joint": self.has_sample_task, **self.task_options})
        except InputError as error:
            raise InputError(f"Parameter task_options: {error}") from None
        return options.replace(max_length=min(options.max_length, self.seq_len))

    def scoring_of(self, metrics: Mapping[str, Any]) -> DownstreamSettings:
        """Return `scoring` for a finished model. Our BERT takes the sample's task in short."""
        kind = metrics.get("architecture", "BertForMaskedLM"), metrics.get("stock", True)
        other = kind != ("BertForMaskedLM", True) or self.init_from or self.ngram_memory
        if other or not self.has_sample_task or self.scoring.retrieval:
            return self.scoring
        short = {"layers": 2, "epochs": 4, "learning_rates": [2e-3], "noise": 0.5}
        return self.scoring.replace(
            **{k: v for k, v in short.items() if k not in self.task_options}
        )

    @property
    def is_scored(self) -> bool:
        """Whether there is any task to score the model on."""
        return bool(self.task_files or self.scoring.retrieval)

    @property
    def processes(self) -> int:
        """The number of processes that train: torchrun's, or else `nproc`."""
        launched = int(os.environ.get("WORLD_SIZE", 1))
        return launched if launched > 1 else self.nproc

    def micro_batch_size(self, processes: int, token_limit: int = 4096) -> int:
        """Return the chunks in a micro-batch: as set, or else the most within `token_limit`."""
        chunks, size, count = self.chunks_per_step, self.micro_batch, self.grad_accum
        if chunks % processes:
            raise InputError(
                f"chunks_per_step {chunks} does not divide among {processes} processes. "
                "Change nproc or chunks_per_step."
            )
        fitting = [n for n in range(1, chunks // processes + 1) if chunks % (n * processes) == 0]
        if not size and not count:
            return max(n for n in fitting if n == 1 or n * self.seq_len <= token_limit)
        # grad_accum may count the micro-batches of the whole step, or those of one process.
        for candidate in fitting:
            counts = (0, chunks // candidate, chunks // candidate // processes)
            if size in (0, candidate) and count in counts:
                return candidate
        raise InputError(
            f"micro_batch {size} with grad_accum {count} does not fit a step of {chunks} chunks "
            f"(chunks_per_step). Set only micro_batch, to a divisor of {chunks // processes}. "
            f"{REFERENCE_HINT}"
        )

    def needs(self) -> tuple[str, ...]:
        if self.bench or (self.bins and self.tokenizer_dir):
            return ()
        return ("01_tokenizer",) if self.bins else ("01_tokenizer", "02_bins")

    def inputs(self) -> Inputs:
        from nawah_lib.bins.index import bin_path
        from nawah_lib.bins.tokens import open_tokens
        from nawah_lib.evaluate import check_tasks

        # A result of the first release is kept as it is, and there None meant the sample's topics.
        made = self.tasks is None and not self.force and read_manifest(self.folder)
        is_first = made and made.format_version == 1 and not self.differences(made.settings)
        tasks = check_tasks(sample_tasks() if is_first else self.task_files, self.scoring)
        bins = {
            f"{language} bins": list(map(bin_path, open_tokens(names, check=False).prefixes))
            for language, names in self.named_bins().items()
        }
        optional = {**self.model_folders, **({"pairs": self.pairs} if self.pairs else {})}
        return {**bins, "tokenizer": [self.tokenizer_folder], "tasks": tasks, **optional}

    def resolved(self) -> dict[str, Any]:
        recipe = {f"recipe.{name}": value for name, value in asdict(self.chosen_recipe).items()}
        start = {"holds_vectors": self.holds_vectors} if self.init_from else {}
        if self.recipe_name == "embed":
            start["began_with_table"] = self.began_with_table
        return {**recipe, "sampling": self.chosen_sampling, **start}

    def stored_resolved(self, manifest: Manifest) -> dict[str, Any]:
        """The second release stored only the recipe that trained, which the model may change."""
        changed = [*manifest.metrics.get("left_out", ())]
        if manifest.settings.get("init_from"):
            changed += ["learning_rate", "muon_learning_rate"]
        used = manifest.metrics.get("recipe", {})
        if used.get("text_weight") and "word_table" in used:  # That `embed` is no longer a recipe.
            used = {}
        recipe = {f"recipe.{k}": v for k, v in used.items() if k not in changed}
        return ({} if self.sampling == "auto" else {"sampling": "start"}) | (
            manifest.resolved or recipe
        )

    def check(self) -> None:
        from nawah_lib.bins.tokens import open_tokens
        from nawah_lib.evaluate import check_tasks
        from nawah_lib.tokenizer.folder import special_ids

        for names in self.bins.values():
            open_tokens(names, check=False)
        list(matches(self.pairs))  # It refuses a pattern that names no file.
        if self.tokenizer_dir:
            special_ids(self.tokenizer_dir)
        for name, (folder,) in self.model_folders.items():
            if not folder.is_dir():
                raise InputError(f"{folder}: no such folder, for {name}. Check the path.")
        if self.keep_step:
            self.trainer_state()
        scoring = self.scoring
        if not self.bench and (self.tasks or self.task_options):
            check_tasks(self.task_files, scoring)
        if self.device.startswith("cuda") or (self.nproc > 1 and self.device == "auto"):
            _device_type(self)
        _check_room(self)

    def check_upstream(self, planned: Mapping[str, StageSettings]) -> None:
        if not self.ngram_memory or self.bench:
            return
        from nawah_lib.tokenizer.folder import load_tokenizer

        first: Any = planned.get("01_tokenizer")
        if folder := self.tokenizer_dir or first.tokenizer:
            size = load_tokenizer(folder).get_vocab_size()
        elif (made := read_manifest(first.folder)) and not first.differences(made.settings):
            size = made.metrics["vocab_size"]  # A small corpus gives fewer than were asked for.
        else:
            size = first.vocab_size
        if size > ID_LIMIT:
            raise InputError(
                f"The n-gram memory takes at most {ID_LIMIT:,} token ids, and the tokenizer has "
                f"{size:,}. Lower vocab_size, or do without the memory."
            )

    def identity(self) -> dict[str, Any]:
        values = super().identity()
        del values["sampling"]  # What it comes to is in `resolved`.
        if self.max_minutes:
            del values["max_steps"]
        if self.teacher or self.pairs:
            del values["recipe"]
        return values

    def is_costly(self, reason: Reason) -> bool:
        return super().is_costly(reason) and reason.name not in _BESIDE_THE_MODEL

    @staticmethod
    def model_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
        """Keep, of a stage's identity, what decides the model."""
        kept = {name: value for name, value in identity.items() if name not in _BESIDE_THE_MODEL}
        if kept.get("resolved", {}).get("sampling") == "spread":
            kept["sampling"] = "spread"  # Earlier checkpoints have no `resolved` to differ from.
        # Left out when unset, as they are in the checkpoints and plans of format 1
        unset = [n for n in _NEWER if kept.get(n) in ({}, [], None, "") or kept.get(n) is False]
        return {name: value for name, value in kept.items() if name not in unset}


def _device_type(settings: PretrainSettings) -> str:
    from nawah_lib.training.devices import choose_device

    return choose_device(settings.device, settings.nproc - 1).type


def _check_room(settings: PretrainSettings) -> None:
    """Refuse a run that cannot fit. The estimates are low, so that one that can is let through."""
    width, start = settings.hidden_size, Path(settings.init_from, "model.safetensors")
    weights = 4 * width * (34_000 + 12 * settings.num_layers * width)  # Bytes
    if start.is_absolute() and start.exists():
        weights = start.stat().st_size
    if not settings.bench:  # For a moment there are three checkpoints, with two moments each.
        require_disk(settings.folder, 10 * weights, "saving checkpoints")
    activations = 64 if settings.recipe == "reference" else 36  # Bytes for each hidden unit
    chunk = activations * settings.seq_len * settings.num_layers * width / GIB
    size, free = settings.micro_batch_size(settings.processes), available_memory_gib()
    spare = free / settings.nproc - _RUNTIME_GIB - 4 * weights / GIB
    # Linux kills a process that outgrows the memory, so on a CPU there is no error to catch.
    if size * chunk > spare and _device_type(settings) == "cpu":
        raise InputError(
            f"Out of memory: micro_batch {size} does not fit in the {free:,.1f} GiB that is free. "
            f"Set micro_batch to {max(1, int(spare / 2 / chunk))} or less and grad_accum to 0, or "
            "lower seq_len, hidden_size, num_layers or nproc."
        )
