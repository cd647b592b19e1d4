"""Run the benchmarks, and write all their results in docs/benchmarks.md."""

import argparse
import subprocess
import sys

from benchmarks.table import BENCHMARKS, pages


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--data", help="the folder that holds corpus/ and morphology/")
    what.add_argument("--table-only", action="store_true", help="use the results as they stand")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    failed = []
    for name in () if args.table_only else args.names or BENCHMARKS:
        print(f"\n== {name}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}", "--data", args.data]
        if subprocess.run(command, check=False).returncode:
            failed.append(name)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote the table in {path}.")
    if failed:
        print(f"These failed, and keep their earlier rows: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
