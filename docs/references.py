"""A MkDocs hook that writes the references from the parser, the settings and the docstrings."""

import argparse
import dataclasses
import html
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from nawah_lib import cli
from nawah_lib.evaluate import DownstreamSettings
from nawah_lib.pipeline.project import STAGES, profile_settings, settings_class
from nawah_lib.pretrain import recipes

ROOT = Path(__file__).parents[1]
# Public names beside those that the packages export
MORE = {
    "runs.code": "fingerprint_function",
    "runs.errors": "Reason",
    "runs.fingerprint": "fingerprint_file fingerprint_value",
    "runs.privacy": "public",
    "runs.stage": "open_stage",
    "corpus.read": "check_corpora choose_field",
    "bins.encode": "encode_corpora",
    "bins.encoder": "encode",
    "verdicts": "Estimate accuracy against_untrained difference interval macro_f1 mean_loss",
    "comparison": "Metric compare findings loss_metric plot_comparison plot_curves",
    "pretrain.bits": "word_score",
    "onebit.standin": "Shape write_random_model",
    "stages.bins.stage": "first_sequences tokenizer_folder",
    "stages.split.stage": "open_inputs planned_shards preview",
    "stages.pretrain.data": "tokenizer_folder",
    "stages.ngram.examples": "serve",
    "stages.lora_probe.results": "loss_verdict",
    "stages.tables.stage": "open_segmenter",
}
_OF_THE_RUN = {"run_dir", "profile"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": "&gt;", "maximum": "≤", "exclusiveMaximum": "&lt;"}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _text(value: object) -> str:
    """Keep a description from being read as HTML or Markdown."""
    return re.sub(r"([|*_\[])", r"\\\1", html.escape(str(value), quote=False))


def _code(value: object) -> str:
    return f"`{value!r}`"


def commands() -> Iterator[str]:
    """Yield each command's own help."""
    for name in cli.COMMANDS:
        actions = cli._parser(name)._actions
        (choices,) = (one.choices for one in actions if isinstance(one, argparse._SubParsersAction))
        command = choices[name]
        command.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=100)
        yield f"## nawah {name}\n\n```text\n{command.format_help()}```"


def _fields(settings: Any, **profiles: dict[str, Any]) -> str:
    rows, schemas = [], settings.model_json_schema()["properties"]
    for name, field in settings.fields().items():
        default = field.get_default(call_default_factory=True)
        others = [f"{key}: {_code(own[name])}" for key, own in profiles.items() if name in own]
        bounds = re.findall(rf"'({'|'.join(_BOUNDS)})': ([\d.e+-]+)", str(schemas[name]))
        limits = ", ".join(f"{_BOUNDS[key]} {float(value):,.15g}" for key, value in bounds[::-1])
        values = "<br>".join([_code(default), *others])
        rows.append([f"`{name}`", values, _text(field.description), limits])
    return _table(["parameter", "default", "meaning", "range"], rows)


def parameters() -> Iterator[str]:
    """Yield the tables of each notebook's parameters, of `task_options` and of the recipes."""
    for stage in STAGES:
        quick, changes = profile_settings(stage, "quick").model_dump(by_alias=True), {}
        for profile in ("wiki", "full"):
            own = profile_settings(stage, profile).model_dump(by_alias=True, exclude=_OF_THE_RUN)
            changes[profile] = {name: value for name, value in own.items() if value != quick[name]}
        yield f"## {stage}\n\n{_fields(settings_class(stage), **changes)}"
    yield "## task_options\n\nThese are also flags of `nawah evaluate`."
    yield _fields(DownstreamSettings)
    named = {k: v for k, v in vars(recipes).items() if isinstance(v, recipes.Recipe)}
    # A field's comment stands beside it, or on the line above.
    source = inspect.getsource(recipes.Recipe)
    found = re.findall(r"^(?:    # (.*)\n)?    (\w+): [^#\n]*(?:# (.*))?", source, re.MULTILINE)
    helps = {name: above or beside for above, name, beside in found}
    rows = [
        [f"`{name}`", *(_code(getattr(one, name)) for one in named.values()), _text(helps[name])]
        for name in (field.name for field in dataclasses.fields(recipes.Recipe))
    ]
    yield "## recipe_options\n\nA fraction is of the run's steps."
    yield _table(["field", *map(str.lower, named), "meaning"], rows)


def public_names() -> dict[str, dict[str, str]]:
    """Map each public module to its names, and those to the modules that define them."""
    found = {}
    for path in sorted(ROOT.glob("nawah_lib/**/__init__.py"), key=lambda path: path.parent.parts):
        package = import_module(".".join(path.parent.relative_to(ROOT).parts))
        if hasattr(package, "__getattr__"):  # From `lazy_names`. Calling it would import torch.
            homes = inspect.getclosurevars(package.__getattr__).nonlocals["homes"]
            found[package.__name__] = {k: f"{package.__name__}.{v}" for k, v in homes.items()}
    for homes in found.values():  # A name may come from a package that is lazy itself.
        homes.update({name: found.get(home, homes)[name] for name, home in homes.items()})
    for module, names in MORE.items():
        found[f"nawah_lib.{module}"] = dict.fromkeys(names.split(), f"nawah_lib.{module}")
    return dict(sorted(found.items()))


def api() -> Iterator[str]:
    """Yield an entry for each public name, or a link if an earlier module has it."""
    seen = set()
    for module, names in public_names().items():
        paths = {name: f"{home}.{name}" for name, home in names.items()}
        yield f"## {module}"
        yield ", ".join(f"[`{name}`][{path}]" for name, path in sorted(paths.items()))
        for name, path in paths.items():
            if path not in seen:  # The fields of settings are on the page of parameters.
                yield f"::: {path}" + name.endswith("Settings") * "\n    options: {members: false}"
        seen.update(paths.values())


def on_files(files: Any, config: Any) -> None:
    """Add the pages that lie in the project's root."""
    from mkdocs.structure.files import File

    for name in ("CONTRIBUTING.md", "CHANGELOG.md"):
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Append each reference to its page's introduction."""
    writers = {f"reference/{one.__name__}.md": one for one in (commands, parameters, api)}
    return "\n\n".join([markdown, *writers.get(page.file.src_uri, list)()])
