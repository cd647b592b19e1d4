"""What 01 and 02 share: a run keeps its corpus, and keeps its test text out of it."""

from collections.abc import MutableMapping
from itertools import chain
from typing import Any, Self

from pydantic import Field

from nawah_lib.corpus.options import Corpora, ReadOptions
from nawah_lib.corpus.read import documents
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import project_root, relative_to
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.privacy import recall, remember
from nawah_lib.runs.settings import Locations, StageSettings

CORPUS_PARAMETERS = ("corpora", "valid_corpora", *ReadOptions.names())
TASK_PARAMETERS = ("tasks", "task_options")


class CorpusSettings(StageSettings):
    """The settings of a stage that has `corpora`."""

    tasks: Locations | None = Field(
        None, description="Labelled files whose dev and test rows are left out; None for 04's"
    )
    task_options: dict[str, Any] = Field(
        {}, description="How those files are read, as in 04, and their split_seed"
    )

    def identity(self) -> dict[str, Any]:
        """A task that is named later rebuilds nothing: its score leaves out the rows that leak."""
        return {k: v for k, v in super().identity().items() if k not in TASK_PARAMETERS}

    def task_texts(self) -> list[str]:
        """Return the dev and test rows of `tasks`, with the two texts of a pair apart."""
        if not (self.tasks or self.task_options.get("retrieval")):
            return []
        from nawah_lib.evaluate.kinds import PAIR
        from nawah_lib.evaluate.settings import DownstreamSettings
        from nawah_lib.evaluate.study import read_tasks

        options = dict(self.task_options)
        seed = options.pop("split_seed", self.seed)
        try:
            study = read_tasks(self.tasks or [], DownstreamSettings(**options), seed)
        except InputError as error:
            raise InputError(
                f"{error} ({self.stage} reads the run's tasks to leave their test rows out. "
                f"With `-p {self.stage[:2]}.tasks []` it reads none.)"
            ) from None
        splits = (one for task in study.tasks for one in task.languages.values())
        rows = (one.texts[row] for one in splits for row in (*one.dev, *one.test))
        return list(dict.fromkeys(side for text in rows for side in text.split(PAIR)))

    def run_corpus(self) -> dict[str, Any]:
        """Return the `corpora` that the run's result was made from; nothing if it named none.

        With them come the options for reading them that these settings leave at their defaults.
        """
        manifest = read_manifest(self.folder)
        if not (manifest and manifest.settings.get("corpora")):
            return {}
        if recall(self.folder.parent, f"{self.stage} forgotten") == manifest.made:
            return {}
        fields, own, recorded = self.fields(), self.parameters(), manifest.settings
        return {
            name: recorded[name]
            for name in CORPUS_PARAMETERS
            if name in own and name in recorded
            if name == "corpora" or own[name] == fields[name].default != recorded[name]
        }

    def with_run_corpus(self) -> Self:
        """Return these settings, with the run's corpus if they name none."""
        if self.parameters()["corpora"] or not (corpus := self.run_corpus()):
            return self
        say(
            f"corpora is empty, so {self.stage} keeps this run's: {corpus['corpora']}. To drop it, "
            f"choose another run_dir, or use `nawah run {self.stage[:2]} --forget corpora`."
        )
        with relative_to(project_root()):
            return self.replace(**corpus)

    def forget_run_corpus(self) -> None:
        """Let empty `corpora` replace the run's present result."""
        if self.run_corpus() and (manifest := read_manifest(self.folder)):
            remember(self.folder.parent, f"{self.stage} forgotten", manifest.made)

    @classmethod
    def _read(cls, namespace: MutableMapping[str, Any]) -> Self:
        return super()._read(namespace).with_run_corpus()


class _Told(CorpusSettings, ReadOptions):
    """The parameters of 01 that say what is held out."""

    valid_corpora: Corpora = Field({})


def valid_texts(valid_corpora: Corpora, options: ReadOptions) -> dict[str, list[str]]:
    """Return each language's validation documents, all of which are left out of training."""
    from nawah_lib.bins.exclude import MAX_CHARACTERS

    texts, size = {language: list[str]() for language in valid_corpora}, 0
    for language, patterns in valid_corpora.items():
        for text in documents(patterns, options, splits="held-out"):
            texts[language].append(text)
            if (size := size + len(text)) > MAX_CHARACTERS:
                raise InputError(
                    f"valid_corpora {language!r}: with this language they have more than the limit "
                    f"of {MAX_CHARACTERS:,} characters. Name a smaller part of them."
                )
    return texts


def held_out_texts(settings: CorpusSettings) -> list[str]:
    """Return what a stage after 01 leaves out: 01's `valid_corpora`, and the tasks' rows.

    If its `tasks` are None, those that 01 was built with count, split by 01's seed.
    """
    made = read_manifest(settings.folder.parent / "01_tokenizer")
    with relative_to(project_root()):
        told = _Told(
            **{k: v for k, v in (made.settings if made else {}).items() if k in _Told.names()}
        )
    if settings.tasks is None:
        options = told.task_options | settings.task_options
        settings = settings.replace(tasks=told.tasks, task_options=options, seed=told.seed)
    return [*chain(*valid_texts(told.valid_corpora, told).values()), *settings.task_texts()]
