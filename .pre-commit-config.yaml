# After `make setup`: pre-commit install. The hooks use the pinned tools in .venv, as CI does.
repos:
  - repo: local
    hooks:
      - id: clear-outputs
        name: notebooks store no outputs
        entry: .venv/bin/jupyter nbconvert --clear-output --inplace --log-level=WARN
        language: system
        files: ^notebooks/.*\.ipynb$
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^nawah_lib/.*\.py$
        pass_filenames: false
