import itertools
import os
import re
import resource
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from nawah_lib import cli

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers share the cores, and thread pools would spin.
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
sys.modules.setdefault("rfc3987_syntax", None)  # As `nawah` does, before nbformat is imported
# A shell starts its background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Equal bytes hold only on a CPU, so `device: auto` must not find a GPU in other tests."""
    if "cuda" not in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` imports only files with such tests, since a GPU machine may have no Jupyter."""
    if config.option.markexpr != "cuda":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    skips = re.compile(rb"torch\.cuda\.(is_available|device_count)\(\)|needs_gpu")
    return None if any(skips.search(file.read_bytes()) for file in files) else True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share costly fixtures in one worker, and start with the slowest."""
    for item in items:
        reasons = " ".join(mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
        if "CUDA" in reasons or "GPU" in reasons:
            item.add_marker(pytest.mark.cuda)
        if "smoke" in item.fixturenames:  # Seven kernels take a quarter of the tests' time.
            item.add_marker(pytest.mark.release)
        shared = {"smoke", "finished"}.intersection(item.fixturenames)
        group = min(shared, default=item.module.__name__)
        item.add_marker(pytest.mark.xdist_group("smoke" if group.endswith("_release") else group))
    items.sort(key=lambda item: item.path.parent.name not in ("pipeline", "pretrain"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real text and golden files, which lies beside the checkout if anywhere."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "golden").is_dir():
        pytest.skip("needs the real text and golden files in ../shared")
    return folder


@pytest.fixture
def no_drawing(monkeypatch):
    """Save figures as blank files. Drawing takes half the time of a small stage."""
    monkeypatch.setattr("nawah_lib.runs.figures._drawn", lambda figure, kind: b"")


@pytest.fixture
def full_disk():
    """Inside `with full_disk(size)`, the system refuses to let any file grow past that size."""

    @contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


class Killed(BaseException):
    """Stands for SIGKILL."""


@pytest.fixture
def killed_at_rename():
    """Inside `with killed_at_rename(n) as kill`, the n-th rename and all that follows it fail.

    In place of a number, a path stands for the rename that would create it.
    """

    @contextmanager
    def killing(number):
        number = number.absolute() if isinstance(number, Path) else number
        kill, renames = SimpleNamespace(happened=False), itertools.count()

        def dying(name, real):
            def call(*arguments, **options):
                is_rename = name in ("rename", "replace")
                here = (next(renames), Path(arguments[1]).absolute()) if is_rename else ()
                if kill.happened or number in here:
                    kill.happened = True
                    raise Killed
                return real(*arguments, **options)

            return call

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            for name in ("rename", "replace", "rmdir"):
                patch.setattr(os, name, dying(name, getattr(os, name)))
            patch.setattr(shutil, "rmtree", dying("rmtree", shutil.rmtree))
            yield kill

    return killing


@pytest.fixture
def nawah(capsys):
    """Run the command in this process, check its exit status, and return all that it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            returned = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            returned = stop.code
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        assert "Traceback" not in printed
        return printed

    return run
