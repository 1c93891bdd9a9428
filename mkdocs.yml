site_name: jaxops
site_dir: build/site
strict: true
theme: readthedocs
exclude_docs: figures.json
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - examples.md
  - conventions.md
  - Families: [deform.md, attention.md, detection.md, geometry.md, sampling.md, losses.md, filtering.md, sparse.md, points.md]
  - Guides: [derivatives.md, migration.md, devices.md, saving.md, troubleshooting.md]
  - API:
      - api/deform.md
      - api/attention.md
      - api/detection.md
      - api/geometry.md
      - api/sampling.md
      - api/losses.md
      - api/filtering.md
      - api/sparse.md
      - api/points.md
      - api/common.md
  - Evidence: [safety.md, figures.md, performance.md]
  - Development: [architecture.md, development.md, extending.md]
  - credits.md
