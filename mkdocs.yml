site_name: Nawah
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
extra_css: [style.css]
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/references.py]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            filters: ["!^_", "^__init__$"]
            heading_level: 3
            merge_init_into_class: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - running.md
  - data.md
  - tokenizers.md
  - pretraining.md
  - classifiers.md
  - experiments.md
  - ngram.md
  - lora.md
  - formats.md
  - benchmarks.md
  - Reference: [reference/commands.md, reference/parameters.md, reference/api.md]
  - Project: [CONTRIBUTING.md, CHANGELOG.md]
