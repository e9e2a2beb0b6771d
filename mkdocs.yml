site_name: streamsvm
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Quick start: index.md
  - From a table to ONNX: guides/tables.md
  - Scoring fraud: guides/fraud.md
  - Forecasting demand: guides/demand.md
  - Monitoring hosts: guides/hosts.md
  - Classifying text: guides/text.md
  - Choosing a model: models.md
  - Self-tuning models: self-tuning.md
  - Forecasting: forecasting.md
  - Partition trees: partition-trees.md
  - Linear models: linear.md
  - Samples and windows: samples.md
  - Forgetting: forgetting.md
  - Scores and alerts: scores.md
  - Explanations: explanations.md
  - scikit-learn: scikit-learn.md
  - The command line: command-line.md
  - Input files: input-files.md
  - Comparing batch and online: compare.md
  - Running on Kafka: production.md
  - Many models: many-models.md
  - Checkpoints: checkpoints.md
  - Export: export.md
  - Examples: examples.md
  - API: api.md
  - How it works: how-it-works.md
  - Benchmarks: benchmarks.md
exclude_docs: hooks/
markdown_extensions:
  - tables
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_missing_types: false
            extensions: [docs/hooks/parameters.py]
            inherited_members: true
            filters: ["!^_"]
            heading_level: 3
            show_if_no_docstring: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
