"""The commands `nawah run`, `status`, `report` and `init`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

import yaml

from nawah_lib.pipeline import executed
from nawah_lib.pipeline.project import (
    STAGES,
    ValueLoader,
    find_stage,
    init_project,
    profile_folder,
    profile_settings,
    settings_class,
    shown,
)
from nawah_lib.pipeline.report import write_report
from nawah_lib.pipeline.runner import Request, run_notebooks
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, warn

_SHOWN_REASONS = 4


def _notebook(text: str) -> str:
    try:
        return find_stage(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def language_and_path(text: str) -> tuple[str, str]:
    """Read an argument written as LANG=PATH."""
    language, _, path = text.partition("=")
    if not language or not path:
        raise argparse.ArgumentTypeError(f"{text!r} is not LANG=PATH, such as 'ar=data/*.jsonl'")
    return language, path


def _add_run_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile",
        metavar="NAME",
        default="quick",
        help="a folder of params/: smoke, quick (the default), wiki, full, or one of your own",
    )
    parser.add_argument(
        "--run-dir", metavar="DIR", default="", help="the run's folder (default: outputs/PROFILE)"
    )


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `nawah run`'s options, which `read_request` reads."""
    _add_run_choice(parser)
    parser.add_argument(
        "--corpus",
        metavar="LANG=PATH",
        type=language_and_path,
        action="append",
        default=[],
        help="a file, folder, quoted glob or URL to use in place of the profile's corpora; "
        "repeat it for more languages or files",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="replace a trained model that is out of date, and compute the notebooks that you "
        "name even if they are up to date",
    )
    parser.add_argument(
        "-p",
        dest="parameters",
        metavar=("NAME", "VALUE"),
        nargs=2,
        action="append",
        default=[],
        help="set a parameter in the named notebooks that have it; VALUE is read as YAML",
    )


def read_request(args: argparse.Namespace, notebooks: list[str]) -> Request:
    """Return the request that the options describe, for these notebooks (none means all)."""
    corpora: dict[str, list[str]] = {}
    for language, path in args.corpus:
        corpora.setdefault(language, []).append(path)
    stages = {*Request(notebooks).stages, *(["01_tokenizer"] if corpora else [])}
    texts = {
        field.alias or name
        for stage in stages
        for name, field in settings_class(stage).model_fields.items()
        if field.annotation is str
    }
    values = {name: _value(name, text, name in texts) for name, text in args.parameters}
    if corpora and "corpora" in values:
        raise InputError("--corpus and -p corpora both name the corpora. Give one of them.")
    return Request(
        notebooks,
        profile=values.pop("profile", args.profile),
        corpora=corpora,
        run_dir=values.pop("run_dir", args.run_dir),
        force=args.force,
        parameters=values,
    )


def _value(name: str, text: str, is_text: bool) -> Any:
    """Read a value as YAML, but keep YAML from making `no`, `010` or `a #b` into something else."""
    if is_text and text != "null" and not (text[:1] in "'\"" and text.endswith(text[:1])):
        return text
    try:
        return yaml.load(text, ValueLoader) if text else text
    except yaml.YAMLError as error:
        if not text.startswith(("[", "{")):
            return text  # A glob such as *.jsonl
        raise InputError(
            f"-p {name} {text}: not YAML ({getattr(error, 'problem', error)}). "
            "Write a list as '[a, b]' and a map as '{ar: a, en: b}', with globs in double quotes."
        ) from None


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah run`."""
    parser.add_argument(
        "notebooks",
        metavar="NOTEBOOK",
        nargs="*",
        type=_notebook,
        help=f"a number or a name: {', '.join(STAGES)} (default: all)",
    )
    add_request_arguments(parser)


def run_run(args: argparse.Namespace) -> int:
    """Run notebooks."""
    run_notebooks(read_request(args, args.notebooks))
    return 0


def add_status_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah status`."""
    parser.add_argument("folder", metavar="RUN_DIR", nargs="?", help="the same as --run-dir")
    _add_run_choice(parser)


def run_status(args: argparse.Namespace) -> int:
    """Print a line for each stage."""
    named = args.folder or args.run_dir
    run_dir = Path(named or profile_settings(next(iter(STAGES)), args.profile).run_dir).absolute()
    say(f"{shown(run_dir)}{'' if run_dir.is_dir() else ' (no such folder yet)'}")
    for stage in executed.run_status(run_dir):
        notes = stage.reasons[:_SHOWN_REASONS]
        if more := stage.reasons[_SHOWN_REASONS:]:
            notes.append(f"and {len(more)} more")
        if stage.manifest and stage.state == "done":
            notes.append(f"took {duration(stage.manifest.seconds)}")
        if stage.error:
            notes.append(f"its last attempt failed: {stage.error}")
        say(f"  {stage.stage:<15}{stage.state:<9}{'; '.join(notes)}")
        if stage.manifest and (changes := _against_profile(stage.stage, stage.manifest.settings)):
            say(f"{'':<26}{changes}")
    return 0


def _against_profile(stage: str, recorded: dict[str, Any]) -> str:
    """Say what a plain `nawah run` would change: a YAML was edited, or the run had options."""
    profile = recorded.get("profile", "quick")
    try:
        profile_folder(profile)
    except InputError:
        return ""  # A run from another project
    changes = profile_settings(stage, profile).differences(recorded)
    return f"params/{profile} would rebuild it: {'; '.join(changes)}" if changes else ""


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah report`."""
    parser.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path, help="a run's folder")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help="where to write (default: report.html in the run, or comparison.html in the first)",
    )
    parser.add_argument(
        "--no-notebooks",
        action="store_true",
        help="show the figures without the notebooks, whose examples quote the corpus",
    )


def run_report(args: argparse.Namespace) -> int:
    """Write a report, and name it."""
    runs = [run.absolute() for run in args.runs]
    for run in runs:
        if not any((run / name).is_dir() for name in (*STAGES, "executed")):
            problem = "holds no stage's results" if run.is_dir() else "no such folder"
            raise InputError(f"{run}: {problem}. Name a run's folder, such as outputs/quick.")
    say(f"Report: {shown(write_report(runs, args.output, notebooks=not args.no_notebooks))}")
    return 0


def add_init_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah init`."""
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to put them")


def run_init(args: argparse.Namespace) -> int:
    """Start a project."""
    written, kept = init_project(args.folder)
    for path in kept:
        warn(f"{path} differs from the packaged file, and was kept. Delete it to get a new one.")
    say(f"Wrote {len(written)} files to {args.folder}.")
    say(f"Next: cd {shlex.quote(str(args.folder))} && nawah run")
    return 0
