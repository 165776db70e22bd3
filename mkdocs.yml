site_name: keras_ssm
theme: readthedocs
nav:
  - Which optimizer?: index.md
  - EigenSSM: eigen.md
  - The study: study.md
  - Speed: speed.md
  - The paper, rerun: paper.md
  - Formulas: formulas.md
  - Keras features: features.md
  - Saving and resuming: saving.md
  - Watching a run: monitor.md
  - Your own rules: rules.md
  - Commands: commands.md
  - Your own data: data.md
  - API reference: api.md
  - Development: development.md
markdown_extensions:
  - fenced_code
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_unknown_params: false
