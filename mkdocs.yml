site_name: mmground
site_description: Visual grounding for MMDetection
site_dir: build/site
use_directory_urls: false # so that the built folder opens without a server
hooks: [docs/site/hooks.py]
exclude_docs: /site/*.py
extra_css: [site/style.css]

theme:
  name: readthedocs
  highlightjs: false # it would come from the internet; Pygments colours the code at build time
  navigation_depth: 2

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # the anchors that GitHub makes

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [projects]
          options:
            allow_inspection: false # read the source, and import no torch
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# The pages outside docs/ are added by hooks.py.
nav:
  - Home: index.md
  - Tutorials:
      - Install: install.md
      - First steps: first-steps.md
      - Your own model: own-model.md
      - Reproduce a row: reproduce.md
      - Extend DQ-DETR: extending.md
  - Guides:
      - Run a model: inference.md
      - Small things, masks and tracks: steps.md
      - Serve a model: serving.md
      - Hand over a model: model-folders.md
      - Export to ONNX: export.md
      - Make it faster: performance.md
      - Prepare your own data: own-data.md
      - Train and test: training.md
      - Use GPUs: gpus.md
      - Work with no network: offline.md
      - Use the parts in your project: reuse.md
      - An example project: examples/own_project/README.md
      - Contribute: contributing.md
  - Models:
      - Model zoo: model-zoo.md
      - DQ-DETR: projects/dq_detr/README.md
      - ReSC: projects/resc/README.md
      - MDETR: projects/mdetr/README.md
      - The open model: open-model.md
      - The referring model: referring.md
      - The small models: small-models.md
      - Peers: peers.md
      - Reference runs: runs.md
      - Model cards:
          - dq-detr-open: projects/mmground/bundled/dq-detr-open/README.md
          - resc-open: projects/mmground/bundled/resc-open/README.md
          - dq-detr-tiny: projects/mmground/bundled/dq-detr-tiny/README.md
          - resc-tiny: projects/mmground/bundled/resc-tiny/README.md
  - Reference:
      - Commands: commands.md
      - Python API: api.md
      - Registered components: components.md
      - Data formats: datasets.md
      - Metrics: metrics.md
      - Architecture: architecture.md
      - Glossary: glossary.md
      - Changelog: CHANGELOG.md
