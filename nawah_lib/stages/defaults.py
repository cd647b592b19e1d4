"""Parameters whose default has changed since a release, and the results that were made before."""

import json
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from nawah_lib.runs.identity import RESOLVED
from nawah_lib.runs.manifest import Manifest, stage_in
from nawah_lib.runs.settings import StageSettings
from nawah_lib.runs.stage import Stage, unfinished_identity

_RESTORED = "restored_from_earlier_release"  # In a result's metrics


def begun_with(settings: StageSettings) -> dict[str, Any] | None:
    """Return the settings, and `resolved`, of the result or unfinished run that these take up.

    Costly work keeps the defaults that it began with. What its record lacks had the earlier one.
    """
    if settings.force:
        return None
    if made := stage_in(settings.folder):  # Opening the stage says what is damaged.
        return made.settings | {RESOLVED: made.resolved}
    for place in (settings.folder / "replacement", settings.folder):
        for path in sorted(place.glob("checkpoints/step-*/checkpoint.json"), reverse=True):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return {RESOLVED: {}} | json.loads(path.read_bytes())["identity"]
    begun = unfinished_identity(settings.folder)
    return None if begun is None else {RESOLVED: {}} | begun


class Default(NamedTuple):
    """What a parameter that is left unset means now, and what it meant."""

    now: Any
    earlier: Any


class ChangedDefaults(StageSettings):
    """Settings whose unset parameters leave a finished result of an earlier release as it is.

    Whatever is built anew, or with force, gets today's values.
    """

    changed: ClassVar[dict[str, Default]] = {}

    def _unset(self) -> set[str]:
        return {name for name in self.changed if getattr(self, name) == self.fields()[name].default}

    def identity(self) -> dict[str, Any]:
        return {k: v for k, v in super().identity().items() if k not in self.changed}

    def resolved(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in self.changed}
        return given | {name: self.changed[name].now for name in self._unset()}

    @classmethod
    def made_with(cls, manifest: Manifest) -> dict[str, Any]:
        """Return the values of the `changed` parameters that a result was made with."""
        earlier = {k: manifest.settings.get(k, one.earlier) for k, one in cls.changed.items()}
        return manifest.resolved or earlier

    def stored_resolved(self, manifest: Manifest) -> dict[str, Any]:
        accepted = self._unset() if _is_earlier(manifest) else ()
        return {k: v for k, v in self.made_with(manifest).items() if k not in accepted}


def _is_earlier(manifest: Manifest) -> bool:
    return not manifest.resolved or _RESTORED in manifest.metrics


def restored(stage: Stage) -> Manifest | None:
    """Return the result that a stage must make again as it was, if only its files are damaged."""
    only_damaged = all(reason.kind == "output" for reason in stage.reasons)
    return stage.previous if only_damaged and not stage.settings.force else None


def keep_earlier_defaults(stage: Stage) -> dict[str, bool]:
    """Give a stage that restores an earlier release's result the values that made it.

    Returns what to add to its metrics, which is nothing for any other stage.
    """
    assert isinstance(settings := stage.settings, ChangedDefaults)
    if not ((manifest := restored(stage)) and _is_earlier(manifest)):
        return {}
    stage.settings = settings.replace(**settings.made_with(manifest))
    stage.scratch /= "earlier"  # Its identity was that of today's values.
    stage.scratch.mkdir(exist_ok=True)
    return {_RESTORED: True}
