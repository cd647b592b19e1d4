"""Which stage needs which, running notebooks, and reports."""

from nawah_lib.pipeline.plan import prepare

__all__ = ["prepare"]
