"""The commands `nawah run`, `status`, `report`, `figures` and `init`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from nawah_lib.commands.options import language_and_path
from nawah_lib.pipeline import executed
from nawah_lib.pipeline.project import (
    STAGES,
    find_stage,
    init_project,
    profile_folder,
    profile_settings,
    settings_class,
    shown,
    user_defaults,
)
from nawah_lib.pipeline.report import write_report
from nawah_lib.pipeline.runner import Request, parameter_names, run_notebooks, split_name
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.parameters import parse_value

_SHOWN_REASONS = 4


def _notebook(text: str) -> str:
    try:
        return find_stage(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
        help="set a parameter in the named notebooks that have it, or with a NAME such as "
        "01.alpha in one of them; VALUE is read as YAML",
    )


def read_request(args: argparse.Namespace, notebooks: list[str]) -> Request:
    """Return the request that the options describe, for these notebooks (none means all)."""
    corpora: dict[str, list[str]] = {}
    for language, path in args.corpus:
        corpora.setdefault(language, []).append(path)
    stages = {*Request(notebooks).stages, *(["01_tokenizer"] if corpora else [])}
    values = dict(_parameter(name, text, stages) for name, text in args.parameters)
    if corpora and any(split_name(name)[1] == "corpora" for name in values):
        raise InputError("--corpus and -p corpora both name the corpora. Give one of them.")
    return Request(
        notebooks,
        profile=values.pop("profile", args.profile),
        corpora=corpora,
        run_dir=values.pop("run_dir", args.run_dir),
        force=args.force,
        parameters=values,
    )


def _parameter(written: str, text: str, stages: set[str]) -> tuple[str, Any]:
    """Read `-p NAME VALUE`. The name keeps its notebook only where it needs one."""
    named, name = split_name(written)
    owners = [stage for stage in stages if name in parameter_names(stage)]
    is_text = any(_is_text(stage, name) for stage in owners if named in ("", stage))
    is_plain = owners == [named] and name not in ("run_dir", "profile")
    return name if is_plain else written, parse_value(name, text, is_text=is_text)


def _is_text(stage: str, name: str) -> bool:
    field = settings_class(stage).fields().get(name)
    return field.annotation is str if field else isinstance(user_defaults(stage)[name], str)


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
    profile_folder(args.profile)
    run_dir = Path(named or profile_settings(next(iter(STAGES)), args.profile).run_dir).absolute()
    say(f"{shown(run_dir)}{'' if run_dir.is_dir() else ' (no such folder yet)'}")
    for stage in executed.run_status(run_dir):
        notes = stage.reasons[:_SHOWN_REASONS]
        if more := stage.reasons[_SHOWN_REASONS:]:
            notes.append(f"and {len(more)} more")
        if stage.manifest and stage.state == "done":
            notes.append(f"took {duration(stage.manifest.seconds)}")
        if stage.mark:
            notes.append(f"{stage.mark}; --force makes it again")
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
        help="leave out the notebooks, whose examples quote the corpus",
    )
    parser.add_argument(
        "--about", metavar="TEXT", default="", help="open with this, such as where the data is from"
    )


def run_report(args: argparse.Namespace) -> int:
    """Write a report, and name it."""
    runs = [run.absolute() for run in args.runs]
    for run in runs:
        if not any((run / name).is_dir() for name in (*STAGES, "executed")):
            problem = "holds no stage's results" if run.is_dir() else "no such folder"
            raise InputError(f"{run}: {problem}. Name a run's folder, such as outputs/quick.")
    path = write_report(runs, args.output, notebooks=not args.no_notebooks, about=args.about)
    say(f"Report: {shown(path)}")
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


def add_figures_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah figures`."""
    parser.epilog = "Each is drawn again from the CSV files beside it, and saved next to its PNG."
    parser.add_argument(
        "paths", metavar="PATH", type=Path, nargs="+", help="any folder of results, or one PNG"
    )
    parser.add_argument("--format", choices=("svg", "pdf"), action="append", help="(default: both)")


def run_figures(args: argparse.Namespace) -> int:
    """Save figures in vector formats."""
    from nawah_lib.pipeline.figures import save_figures_as

    for path in args.paths:
        written = list(save_figures_as(path.expanduser(), args.format or ("svg", "pdf")))
        if not written:
            raise InputError(
                f"{path}: no figure of Nawah's is there with its CSV files. Name a run's folder."
            )
        say("\n".join(map(shown, written)))
    return 0
