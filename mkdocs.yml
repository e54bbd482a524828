site_name: vidlang
site_description: Distributed video-language pre-training on PyTorch Lightning
site_dir: build/site
use_directory_urls: false  # The built site then also opens from a disk, with no server.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/
extra_css: [site.css]
watch: [README.md, CONTRIBUTING.md]

theme:
  name: readthedocs
  highlightjs: false  # It would load from another host. Pygments colours the code as the site is built.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source and import nothing, so that a build does not wait for torch.
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false  # A name is public at the top of its package, wherever it is defined.
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to prepare data:
      - data.md
      - formats.md
      - transcribing.md
      - curating.md
      - extracting.md
      - large-datasets.md
  - How to train:
      - training.md
      - towers.md
      - smaller-models.md
      - lightning.md
      - launching.md
      - gpu.md
      - doctor.md
      - resuming.md
      - unattended.md
      - status.md
      - tracking.md
  - How to use and extend a model:
      - tasks.md
      - using.md
      - comparing.md
      - reproducing.md
      - objectives.md
      - adding-a-model.md
  - Models:
      - fidelity.md
      - models/univl.md
      - models/hero.md
      - models/vlm.md
      - models/clipbert.md
      - models/videobert.md
      - models/decembert.md
      - models/vatt.md
      - models/victor.md
      - models/cbt.md
      - models/actbert.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - recipes.md
      - decoding.md
  - Figures:
      - speed.md
      - scaling.md
      - msrvtt.md
  - Development:
      - architecture.md
      - development.md
      - contributing.md
