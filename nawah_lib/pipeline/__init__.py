"""Which stage needs which, running notebooks, and reports."""

from nawah_lib.runs import lazy_names

__all__, __getattr__, __dir__ = lazy_names(
    __name__,
    {
        "plan": ["prepare"],
        "project": ["profile_settings"],
        "runner": ["Request", "run_notebooks"],
        "executed": ["run_status"],
        "report": ["write_report"],
    },
)
