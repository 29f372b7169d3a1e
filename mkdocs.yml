site_name: oarlock
site_description: An event-driven trainer for JAX
site_dir: build/site
strict: true
# The pages then open from a folder, too.
use_directory_urls: false
exclude_docs: "*.py\n__pycache__/"
watch: [README.md, CHANGELOG.md]
hooks: [docs/hooks/api.py, docs/hooks/notebook.py, docs/hooks/repository.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # No web fonts: the site asks nothing of another host.
  font: false
  icon: {logo: material/rowing}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.prune
    - navigation.tabs
    - search.highlight
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}
extra:
  generator: false
extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - meta
  - search:
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      enable_inventory: true
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            extensions: [docs/hooks/docstrings.py]
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Installing: installing.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/index.md
      - guides/table.md
      - guides/fine-tune.md
      - guides/flax.md
      - guides/update-equation.md
      - guides/gan.md
      - guides/preemption.md
      - guides/many-devices.md
      - guides/export.md
      - guides/caffe.md
      - guides/paddle.md
  - Reference:
      - Overview: reference.md
      - Training:
          - training.md
          - training-options.md
          - update-equations.md
          - custom-steps.md
          - handlers.md
          - logs.md
          - checkpoints.md
          - distributed.md
          - debugging.md
      - Models:
          - your-model.md
          - flax-and-equinox.md
          - pytorch.md
          - torch-operators.md
          - fine-tuning.md
          - topology.md
          - layers.md
          - array-layers.md
          - costs-and-metrics.md
          - sequences.md
          - sequence-models.md
          - recurrent-groups.md
          - parameters.md
      - Data and files:
          - readers.md
          - loaders.md
          - data-files.md
          - frames.md
          - weight-files.md
          - onnx.md
      - Command line:
          - command-line.md
          - tables.md
      - Other systems:
          - coming-from.md
          - caffe.md
          - caffe-layers.md
          - pycaffe.md
          - paddle.md
          - paddle-v2.md
          - paddle-training.md
          - singa-and-caffe2.md
      - limits.md
      # docs/hooks/api.py adds the modules.
      - Python API: [Overview: api.md]
      - examples.md
      - changelog.md
  - How it works:
      - design/index.md
      - design/resume.md
      - performance.md
      - development.md
