# In the project's root: micromamba create -f environment.yml (or conda env create).
# conda brings Python, and pip the same pinned packages as `make setup`.
name: nawah
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[test]
      - ./launcher
