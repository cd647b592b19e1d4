"""The commands `nawah run`, `status`, `report`, `figures` and `init`."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from nawah_lib.commands.options import by_label, language_and_path
from nawah_lib.pipeline.project import STAGES, find_stage, init_project, shown
from nawah_lib.pipeline.report import write_report
from nawah_lib.pipeline.request import Request, parse_parameters
from nawah_lib.pipeline.runner import run_notebooks, status_lines
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError

_EXAMPLES = "let the report quote your own text; the embedded sample is always shown"


def _notebook(text: str) -> str:
    try:
        return find_stage(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_run_choice(parser: argparse.ArgumentParser) -> None:
    text = "a folder of params/: smoke, quick, wiki, full or yours (default: the run's, or quick)"
    parser.add_argument("--profile", metavar="NAME", default="", help=text)
    text = "the run's folder (default: outputs/PROFILE)"
    parser.add_argument("--run-dir", metavar="DIR", default="", help=text)


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `nawah run`'s options, which `read_request` reads."""
    _add_run_choice(parser)
    parser.add_argument(
        "--corpus",
        metavar="LANG=PATH",
        type=language_and_path,
        action="append",
        help="a file, folder, quoted glob or URL to use in place of the profile's corpora; "
        "repeat it for more languages or files",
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
    text = "take back a parameter, or the corpus, that the run remembers from an earlier command"
    parser.add_argument("--forget", metavar="NAME", action="append", default=[], help=text)
    text = "replace an outdated model, and compute the named notebooks even if they are up to date"
    parser.add_argument("--force", action="store_true", help=text)


def read_request(args: argparse.Namespace, notebooks: Sequence[str]) -> Request:
    """Return the request that the options describe, for these notebooks (none means all)."""
    stages = {*Request(notebooks).stages, *(["01_tokenizer"] if args.corpus else [])}
    values = parse_parameters(args.parameters, stages)
    return Request(
        notebooks,
        profile=values.pop("profile", args.profile),
        corpora=by_label(args.corpus),
        run_dir=values.pop("run_dir", args.run_dir),
        force=args.force,
        parameters=values,
        forget=args.forget,
        with_examples=getattr(args, "with_examples", False),
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah run`."""
    text = f"a number or a name: {', '.join(STAGES)} (default: all)"
    parser.add_argument("notebooks", metavar="NOTEBOOK", nargs="*", type=_notebook, help=text)
    add_request_arguments(parser)
    parser.add_argument("--with-examples", action="store_true", help=_EXAMPLES)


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
    run_dir = Request(profile=args.profile, run_dir=args.folder or args.run_dir).folder
    say("\n".join(status_lines(run_dir)))
    return 0


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah report`."""
    text = "a run's folder, several to compare, or one executed notebook"
    parser.add_argument("runs", metavar="PATH", nargs="+", type=Path, help=text)
    text = "where to write (default: RUN/report.html, FIRST/comparison.html or NOTEBOOK.html)"
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help=text)
    parser.add_argument("--with-examples", action="store_true", help=_EXAMPLES)
    text = "show all of a notebook's code, and not only its functions"
    parser.add_argument("--with-code", action="store_true", help=text)
    parser.add_argument("--no-notebooks", action="store_true", help="leave out the notebooks")
    text = "open with this, such as where the data is from"
    parser.add_argument("--about", metavar="TEXT", default="", help=text)


def run_report(args: argparse.Namespace) -> int:
    """Write a report, and name it."""
    options = {name: getattr(args, name) for name in ("about", "with_examples", "with_code")}
    page = write_report(args.runs, args.output, notebooks=not args.no_notebooks, **options)
    say(f"Report: {shown(page)}")
    return 0


def add_init_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah init`."""
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to put them")


def run_init(args: argparse.Namespace) -> int:
    """Start a project."""
    say(f"Wrote {len(init_project(args.folder))} files to {args.folder}.")
    say(f"Next: cd {shlex.quote(str(args.folder))} && nawah run")
    return 0


def add_figures_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah figures`."""
    parser.epilog = "Each is drawn again from the CSV files beside it, and saved next to its PNG."
    text = "any folder of results, or one PNG"
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+", help=text)
    parser.add_argument("--format", choices=("svg", "pdf"), action="append", help="(default: both)")


def run_figures(args: argparse.Namespace) -> int:
    """Save figures in vector formats."""
    from nawah_lib.pipeline.figures import save_figures_as

    for path in args.paths:
        saved = save_figures_as(path.expanduser(), args.format or ("svg", "pdf"))
        say("\n".join(map(shown, saved)))
    return 0
