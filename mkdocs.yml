site_name: jaxkern
site_description: Support vector machines in JAX, with composable kernels tuned by gradient
site_dir: build/site
# Links then also work when the site is opened from the disk.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - auto.md
      - kernels.md
      - machines.md
      - tuning.md
      - gaussian-processes.md
      - scikit-learn.md
      - research.md
      - command-line.md
      - input.md
      - plots.md
      - file-format.md
      - scale.md
      - low-rank.md
  - Background:
      - how-it-works.md
      - architecture.md
      - extending.md
      - benchmarks.md
  - API reference:
      - Overview: api.md
      - reference/estimators.md
      - reference/tuning.md
      - reference/kernels.md
      - reference/kernel-tools.md
      - reference/functions.md
      - reference/plots.md
      - reference/files.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [jaxkern]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/signatures.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
