"""Import paths of earlier releases, which keep working: each leads to where its names are today."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A released module -> the modules that hold its names now. One that still exists keeps its own.
MOVED = {
    "bins.assemble": "bins.pieces",
    "bins.commands": "commands.shards",
    "bins.provenance": "bins.tokens",
    "bins.schedule": "bins.encode",
    "bins.settings": "stages.bins.settings",
    "bins.split_settings": "stages.split.settings bins.cuts",
    "bins.split_stage": "stages.split.stage",
    "bins.stage": "stages.bins.stage",
    "bins.summary": "stages.bins.stage",
    "corpus.csv_files": "corpus.formats",
    "corpus.faults": "corpus.options",
    "corpus.json_files": "corpus.formats",
    "corpus.parquet_files": "corpus.columnar",
    "corpus.source": "corpus.streams",
    "ngram.canonical": "ngram.addressing",
    "ngram.fileset": "ngram.files ngram.store",
    "ngram.hooks": "ngram.model",
    "ngram.lookup": "ngram.store",
    "ngram.sources": "ngram.files",
    "ngram.tensorfile": "ngram.files",
    "onebit.commands": "commands.onebit",
    "onebit.figures": "stages.lora_probe.results",
    "onebit.finetune": "stages.lora_probe.stage",
    "onebit.frugal": "onebit.layers",
    "onebit.hub": "onebit.container",
    "onebit.settings": "stages.lora_probe.settings",
    "onebit.simd": "onebit.kernel",
    "onebit.stage": "stages.lora_probe.stage stages.lora_probe.results",
    "pipeline.commands": "commands.runs",
    "pipeline.compare": "commands.experiments",
    "pipeline.pretrain_command": "commands.pretrain",
    "pipeline.report.notebook": "pipeline.report.page",
    "pipeline.report.summary": "pipeline.report.page pipeline.report.comparison",
    "pipeline.stages": "pipeline.project",
    "pipeline.status": "pipeline.executed",
    "pipeline.tables_command": "commands.tables",
    "pipeline.upstream": "pipeline.plan",
    "pretrain.bench": "stages.pretrain.bench",
    "pretrain.checks": "stages.pretrain.settings",
    "pretrain.data": "stages.pretrain.data",
    "pretrain.encoder": "pretrain.shortcut",
    "pretrain.examples": "stages.pretrain.data stages.pretrain.saved",
    "pretrain.export": "stages.pretrain.saved",
    "pretrain.figures": "stages.pretrain.results",
    "pretrain.job": "stages.pretrain.job",
    "pretrain.jobs": "stages.pretrain.job",
    "pretrain.masking": "pretrain.method",
    "pretrain.memory": "stages.pretrain.job",
    "pretrain.records": "stages.pretrain.launch",
    "pretrain.run": "stages.pretrain.launch",
    "pretrain.sampled": "pretrain.shortcut",
    "pretrain.settings": "stages.pretrain.settings",
    "pretrain.stream": "pretrain.data",
    "runs.paths": "runs.files",
    "runs.progress": "runs.display",
    "runs.retry": "runs.remote",
    "studies": "",
    "studies.ablation": "",
    "studies.ablation.arms": "stages.ngram.ablation",
    "studies.ablation.causal": "stages.ngram.causal",
    "studies.ablation.conclusion": "stages.ngram.results stages.ngram.settings",
    "studies.ablation.examples": "stages.ngram.examples",
    "studies.ablation.figures": "stages.ngram.results",
    "studies.ablation.settings": "stages.ngram.settings",
    "studies.ablation.stage": "stages.ngram.stage",
    "studies.ablation.survey": "ngram.survey",
    "studies.ablation.text": "stages.ngram.ablation",
    "studies.downstream": "evaluate",
    "studies.downstream.card": "evaluate.card",
    "studies.downstream.commands": "commands.evaluate",
    "studies.downstream.encoder": "evaluate.encoder",
    "studies.downstream.export": "evaluate.saved",
    "studies.downstream.finetune": "evaluate.finetune",
    "studies.downstream.linear": "evaluate.linear",
    "studies.downstream.methods": "evaluate.methods",
    "studies.downstream.naming": "evaluate.files",
    "studies.downstream.results": "evaluate.scores",
    "studies.downstream.rows": "evaluate.rows",
    "studies.downstream.scores": "evaluate.scores",
    "studies.downstream.settings": "evaluate.settings",
    "studies.downstream.study": "evaluate.study",
    "studies.downstream.tasks": "evaluate.tasks evaluate.files evaluate.rows",
    "studies.pretraining": "stages.pretrain.stage stages.pretrain.results",
    "studies.tables": "",
    "studies.tables.columns": "tokenizer.metrics",
    "studies.tables.downstream": "pipeline.study",
    "studies.tables.encoder": "tokenizer.metrics",
    "studies.tables.gold": "tokenizer.metrics",
    "studies.tables.grid": "tokenizer.grid",
    "studies.tables.results": "stages.tables.results",
    "studies.tables.settings": "stages.tables.settings",
    "studies.tables.stage": "stages.tables.stage",
    "studies.tables.training": "stages.tables.training",
    "tokenizer.fertility": "stages.tokenizer.results",
    "tokenizer.morphs": "tokenizer.segmenters",
    "tokenizer.segment_options": "stages.tokenizer.settings",
    "tokenizer.segmenters": "stages.tokenizer.segmenter",
    "tokenizer.settings": "stages.tokenizer.settings",
    "tokenizer.stage": "stages.tokenizer.stage",
    "tokenizer.words": "tokenizer.dictionary",
    "training.budget": "training.loop",
    "training.stepper": "training.loop",
}
_PREFIX = "nawah_lib."
_unpatched: dict[tuple[str, str], Any] = {}


class _Released(ModuleType):
    """A module whose missing names are read, and patched, where they live now."""

    def _homes(self) -> Iterator[ModuleType]:
        names = MOVED[self.__name__.removeprefix(_PREFIX)].split()
        return (import_module(_PREFIX + name) for name in names)

    def _home_of(self, name: str) -> ModuleType | None:
        if name.startswith("__") or name in vars(self):
            return None
        return next((home for home in self._homes() if hasattr(home, name)), None)

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [one for home in (self, *self._homes()) for one in vars(home) if one[0] != "_"]
        if home := self._home_of(name):
            return getattr(home, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a submodule sets it on its package, and that is no patch.
        if not isinstance(value, ModuleType) and (home := self._home_of(name)):
            _unpatched.setdefault((self.__name__, name), getattr(home, name))
            setattr(home, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if (self.__name__, name) in _unpatched:  # This is how `unittest.mock` undoes a patch.
            setattr(self._home_of(name), name, _unpatched.pop((self.__name__, name)))
        else:
            super().__delattr__(name)


class _Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Released(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX) not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin):
            spec = ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    """Let Python import the released paths."""
    sys.meta_path.insert(0, _Finder)
