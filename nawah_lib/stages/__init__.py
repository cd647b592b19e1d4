"""For each notebook, under its name: its settings, and its entry function and figures."""
