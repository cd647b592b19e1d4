"""What a run's folder remembers of the commands that made it."""

import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from nawah_lib.pipeline.project import STAGES, profiles
from nawah_lib.runs.files import is_remote
from nawah_lib.runs.manifest import read_manifest, stage_in
from nawah_lib.runs.privacy import recall, remember
from nawah_lib.runs.settings import StageSettings
from nawah_lib.stages.corpus import CorpusSettings

_KEY = "command line"


@dataclass
class Memory:
    """The options that a run was given. Paths are recorded ones, from the project's root."""

    profile: str = ""
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)  # By stage
    presets: list[Any] = field(default_factory=list)  # The corpora that came from a profile
    # By stage: when the result was made that was there as the corpus was last given
    replaces: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        """Return a run's memory. A run that no command made has its first result's profile."""
        memory = cls(**recall(run_dir, _KEY) or {})
        for stage in STAGES:
            if not memory.profile and (manifest := stage_in(run_dir / stage)):
                memory.profile = manifest.settings.get("profile", "")
        if memory.profile not in profiles():  # The run may come from another project.
            memory.profile = ""
        return memory

    def write(self, run_dir: Path) -> None:
        """Store the memory in the run's local file."""
        remember(run_dir, _KEY, asdict(self))

    def values(self, settings: StageSettings, without: Collection[str] = ()) -> dict[str, Any]:
        """Return the remembered values that go over a profile's `settings`.

        The corpus is that of the stage's result, which a notebook or an earlier release may have
        made, unless the user has written another into the profile, or a command has given
        another since.
        """
        own = settings.parameters()
        values = dict(self.parameters.get(settings.stage, {}))
        if isinstance(settings, CorpusSettings) and "corpora" not in without:
            built = settings.run_corpus()
            is_preset = all(is_remote(one) for paths in own["corpora"].values() for one in paths)
            is_users = is_preset and built.get("corpora") not in [own["corpora"], *self.presets]
            made = getattr(read_manifest(settings.folder), "made", "")
            is_newer = "corpora" in values and self.replaces.get(settings.stage) == made
            if not is_newer and ("corpora" in values or not own["corpora"] or is_users):
                values |= built
        return {name: one for name, one in values.items() if name in own and name not in without}


def as_options(values: Mapping[str, Any], prefix: str = "") -> str:
    """Write parameters as the `-p` options that set them."""
    return " ".join(
        shlex.join(["-p", prefix + name, json.dumps(value, ensure_ascii=False)])
        for name, value in values.items()
    )
