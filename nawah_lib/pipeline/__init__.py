"""Which stage needs which, running notebooks, and reports."""

from nawah_lib.pipeline.upstream import build_upstream, prepare

__all__ = ["build_upstream", "prepare"]
