"""`python -m publish`: run the studies, and then build the site from those that have finished."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nawah_lib.runs.display import listed, say
from nawah_lib.runs.errors import InputError, nearest, warn
from publish.pages import HERE, PUBLISHED, build_site
from publish.studies import Study, read_studies


def main(arguments: Sequence[str] | None = None) -> None:
    """Parse the command line, and publish."""
    parser = argparse.ArgumentParser("python -m publish", description=__doc__)
    add = parser.add_argument
    add("names", metavar="STUDY", nargs="*", help="run only these (default: all)")
    add("--pages", action="store_true", help="run nothing, and only build the site")
    add("--fetch", action="store_true", help="first download data/, if it is not there")
    add("--jobs", type=int, default=2, help="studies at a time, each on one thread (default: 2)")
    add("--studies", type=Path, default=HERE / "studies.toml", help="another list of studies")
    add("--out", type=Path, default=PUBLISHED, help=f"the site's folder (default: {PUBLISHED})")
    args = parser.parse_args(arguments)
    try:
        studies = read_studies(args.studies)
        for name in set(args.names) - studies.keys():
            raise InputError(f"There is no study {name!r}. {nearest(name, studies)}")
        if not args.pages:
            _run([studies[name] for name in args.names or studies], args.jobs, args.fetch)
        if not (finished := [one for one in studies.values() if one.commit]):
            raise InputError("No study has finished. Run them: python -m publish")
        if missing := [name for name, one in studies.items() if not one.commit]:
            warn(f"The site leaves out what has not finished: {listed(missing)}.")
        build_site(finished, args.out)
    except InputError as error:
        parser.exit(1, f"{error}\n")
    say(f"Site: {args.out / 'index.html'}")


def _run(studies: Sequence[Study], jobs: int, may_fetch: bool) -> None:
    if any("data/" in one.commands for one in studies) and not Path("data").exists():
        if not may_fetch:
            raise InputError("data/: no such folder. Put the data there, or add --fetch.")
        from publish.fetch import fetch

        fetch(Path("data"))
    with ThreadPoolExecutor(max(1, jobs)) as pool:  # One that fails lets the others finish.
        runs = [pool.submit(study.run) for study in studies]
    for run in runs:
        run.result()


if __name__ == "__main__":
    main()
