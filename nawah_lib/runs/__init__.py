"""What every stage shares: settings, manifests, safe writes, progress, figures and errors."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from nawah_lib.runs.errors import one_line_if_stopped


def lazy_names(
    package: str, modules: Mapping[str, Sequence[str]]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__all__`, `__getattr__` and `__dir__`, for names imported when used."""
    homes = {name: module for module, names in modules.items() for name in names}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with one_line_if_stopped(f"importing {name}"):  # Importing torch takes seconds.
            return getattr(import_module(f"{package}.{homes[name]}"), name)

    return sorted(homes), find, lambda: sorted(homes)


_MODULES = {
    "csvfile": ["read_csv", "write_csv"],
    "figures": ["COLOURS", "language_name", "new_figure", "save_figure"],
    "files": ["resolve"],
    "fingerprint": ["fingerprint_value"],
    "manifest": ["Manifest", "read_manifest"],
    "publish": ["publishing", "publishing_file"],
    "settings": ["folder_or_name"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
