"""A run keeps its corpus: empty `corpora` never replace a result made from a user's text."""

from collections.abc import MutableMapping
from typing import Any, Self

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.runs.display import say
from nawah_lib.runs.files import project_root, relative_to
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.privacy import recall, remember
from nawah_lib.runs.settings import StageSettings

CORPUS_PARAMETERS = ("corpora", "valid_corpora", *ReadOptions.names())


class CorpusSettings(StageSettings):
    """The settings of a stage that has `corpora`."""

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
