# ARGS goes to the command, as in: make run ARGS='--profile smoke'
ARGS ?=
PYTHON ?= python3
PYTHON312 ?= python3.12
BIN ?= $(CURDIR)/.venv/bin
PIP = "$(BIN)/python" -m pip install --constraint constraints.txt
ACTIVE = PATH="$(BIN):$$PATH"
PYTEST = pytest --numprocesses auto --maxprocesses 4 $(ARGS)

.PHONY: help setup run test test-lowest lint docs lab setup-bench pins

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

setup: .venv/.installed  ## Install the pinned versions into .venv

.venv/.installed: pyproject.toml constraints.txt launcher/pyproject.toml launcher/papermill_launcher.py
	@test -x .venv/bin/pip || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"Nawah needs Python 3.11 or later. Name one: make setup PYTHON=python3.12")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[test]' ./launcher
	touch $@

run: setup  ## Run every notebook with the quick profile, and write the report
	$(ACTIVE) nawah run $(ARGS)

test: setup  ## Run the tests
	$(ACTIVE) $(PYTEST)

test-lowest:  ## Run the tests on Python 3.12 with the lowest versions, in .venv-lowest
	test -x .venv-lowest/bin/pip || $(PYTHON312) -m venv .venv-lowest
	.venv-lowest/bin/pip install --constraint constraints-lowest.txt --editable '.[test]' ./launcher torchvision
	@# With no constraints, as a user installs it, pip must find nothing to replace.
	.venv-lowest/bin/pip install --dry-run . | tail -n 1 | grep -x 'Would install nawah-[0-9.]*'
	PATH="$(CURDIR)/.venv-lowest/bin:$$PATH" $(PYTEST)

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
