"""What a report may show of a stage: rule 5, for the user's text and parameters."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nawah_lib.pipeline.executed import Status
from nawah_lib.pipeline.project import HIDDEN, settings_class, without_own_text
from nawah_lib.runs.manifest import Manifest, is_sample, makers
from nawah_lib.runs.privacy import public
from nawah_lib.runs.settings import flat_settings

_QUOTED = ("text", "prompts", "sentences", "examples")  # Parameters whose values are examples


def own_examples(stage: str, values: Mapping[str, Any]) -> list[str]:
    """Name the parameters in which the user gave example texts of their own."""
    fields = settings_class(stage).fields()
    return [n for n in _QUOTED if n in fields and values.get(n) and values[n] != fields[n].default]


def shown_parameters(stage: str, values: Mapping[str, Any], with_examples: bool) -> dict[str, Any]:
    """Return a stage's parameters as others may see them, with `HIDDEN` for those they may not."""
    values = without_own_text(stage, flat_settings(values))
    quoted = {
        name: values[name] if with_examples else HIDDEN for name in own_examples(stage, values)
    }
    return public(values) | quoted


def first_inputs(manifest: Manifest, names: str = ".*") -> Iterator[Mapping[str, Any]]:
    """Yield each path that this stage or one before it read and no stage wrote, as an input.

    Only the inputs whose names match the regular expression `names` are followed.
    """
    for name, described in manifest.inputs.items():
        for pattern in described["patterns"] if re.fullmatch(names, name) else ():
            single = described | {"patterns": [pattern]}
            if before := makers(replace(manifest, inputs={name: single}), name):
                yield from first_inputs(before[0], names)
            else:
                yield single


def is_only_sample(status: Status) -> bool:
    """Tell whether all that a stage has read came with Nawah, so that it quotes nothing private."""
    manifest = status.manifest
    # What a stale stage read may have been replaced by the sample since.
    if not manifest or status.state != "done" or own_examples(status.stage, manifest.settings):
        return False
    return all(map(is_sample, first_inputs(manifest)))
