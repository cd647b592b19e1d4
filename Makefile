# ARGS goes to the command, as in: make run ARGS='--profile smoke'
ARGS ?=
PYTHON ?= python3
BIN ?= $(CURDIR)/.venv/bin
PIP = "$(BIN)/python" -m pip install --constraint constraints.txt
ACTIVE = PATH="$(BIN):$$PATH"

.PHONY: help setup run test lint docs lab setup-bench pins

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

setup: .venv/.installed  ## Install the pinned versions into .venv

.venv/.installed: pyproject.toml constraints.txt launcher/pyproject.toml launcher/papermill_launcher.py
	@test -x .venv/bin/pip || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"Nawah needs Python 3.11 or later. Name one: make setup PYTHON=python3.12")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[test]' ./launcher
	touch $@

run: setup  ## Run every notebook with the quick profile, and write the report
	$(ACTIVE) nawah run $(ARGS)

test: setup  ## Run the tests
	$(ACTIVE) pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: setup  ## Check style and types
	$(ACTIVE) ruff check
	$(ACTIVE) ruff format --check
	$(ACTIVE) mypy

docs: setup  ## Build the manual, with its references and search, in site/
	$(ACTIVE) python -m mkdocs build --strict

lab: setup  ## Open JupyterLab
	$(ACTIVE) jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

setup-bench: setup  ## Also install the baselines that the benchmarks compare with
	$(PIP) --editable '.[bench]'

pins:  ## Rewrite constraints.txt from what .venv holds; use the oldest Python for that
	{ echo '# The exact versions that `make setup` installs. Written by `make pins`.'; \
	  "$(BIN)/python" -m pip list --format=freeze | sed -E '/^(nawah|pip==)/d; s/\+.*//'; \
	} > constraints.txt
