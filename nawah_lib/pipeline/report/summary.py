"""What a report says about a finished stage: its figures, and how to get them again."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from nawah_lib.pipeline.project import profile_settings
from nawah_lib.pipeline.report.notebook import image_address
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.settings import describe_changes


def as_figure(value: Any) -> str:
    """Write a measured value: numbers with four digits that count, or all of a whole one's."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return as_setting(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def as_setting(value: Any) -> str:
    """Write a value in full, as `-p` would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def pictures(manifest: Manifest) -> list[tuple[str, str]]:
    """Return the description and address of each of a stage's figures, the chief one first."""
    names = [name for name in manifest.outputs if name.endswith(".png") and "/" not in name]
    names.sort(key=lambda name: name != manifest.metrics.get("figure"))
    return [
        (f"{manifest.stage}: {path.stem.replace('_', ' ')}", image_address(path.read_bytes()))
        for name in names
        if (path := manifest.folder / name).is_file()
    ]


def flat_metrics(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the single values in nested metrics, under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= flat_metrics(value, f"{prefix}{name}.")
        elif not isinstance(value, list):
            flat[f"{prefix}{name}"] = value
    return flat


def command(manifest: Manifest) -> str:
    """Return the command that builds a stage with its recorded settings."""
    profile = manifest.settings.get("profile", "quick")
    try:
        usual = profile_settings(manifest.stage, profile).recorded()
    except InputError:
        profile, usual = "quick", {}  # Another project's profile: every value is spelt out.
    words = ["nawah", "run", manifest.stage, "--profile", profile]
    for name, value in manifest.settings.items():
        if name != "profile" and describe_changes(usual, {name: value}):
            words += ["-p", name, json.dumps(value, ensure_ascii=False)]
    return shlex.join(words)
