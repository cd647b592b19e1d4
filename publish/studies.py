"""The studies of studies.toml: run their commands, and remember which have finished."""

import json
import os
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from nawah_lib.runs.code import library_origin
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import write_json

WORK = Path("outputs/publish")  # Each study's log, and the record that it has finished


@dataclass(frozen=True)
class Study:
    """Some commands, and the page that they leave. studies.toml explains the fields."""

    name: str
    title: str
    about: str
    commands: str
    page: str = ""
    question: str = ""
    notebooks: str = ""
    figures: dict[str, str] = field(default_factory=dict)

    @property
    def record(self) -> Path:
        """The file that says with which commit and commands the study finished."""
        return WORK / f"{self.name}.json"

    @property
    def commit(self) -> str | None:
        """The commit that ran these very commands to their end; None if none has."""
        made = json.loads(self.record.read_bytes()) if self.record.is_file() else {}
        return made["commit"] if made.get("commands") == self.commands else None

    def run(self) -> None:
        """Run the commands on one thread. They reuse what is finished, and resume what is not."""
        say(f"{self.name}: started.")
        WORK.mkdir(parents=True, exist_ok=True)
        self.record.unlink(missing_ok=True)
        log, started = WORK / f"{self.name}.log", time.perf_counter()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": path}
        with log.open("w") as file:
            command = ["bash", "-ec", self.commands]
            if subprocess.run(command, env=environment, stdout=file, stderr=file).returncode:
                raise InputError(f"{self.name} failed. {log} says why.")
        commit = library_origin().get("commit", "unknown")
        write_json(self.record, {"commit": commit, "commands": self.commands})
        say(f"{self.name}: took {duration(time.perf_counter() - started)}.")


def read_studies(path: Path) -> dict[str, Study]:
    """Return the studies of a TOML file, in the order of the index."""
    tables = tomllib.loads(path.read_text("utf-8"))
    return {name: Study(name, **fields) for name, fields in tables.items()}
