"""Self-contained HTML reports: of one run, or of several side by side."""

from nawah_lib.pipeline.report.page import write_report

__all__ = ["write_report"]
