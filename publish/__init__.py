"""Run the published studies, and build their site in outputs/published: `python -m publish`."""
