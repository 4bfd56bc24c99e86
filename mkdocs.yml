site_name: hushtorch
site_description: PyTorch on data that you may not see
site_dir: build/site
strict: true
validation:
  anchors: warn
  omitted_files: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_style: google
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }

nav:
  - First steps:
      - Overview: index.md
      - first-model.md
      - deployment.md
      - hospitals.md
      - bank-and-shop.md
  - How-to:
      - encrypted.md
      - tables.md
      - analyses.md
      - training.md
      - private-training.md
      - language-models.md
      - command.md
      - join.md
      - checkpoints.md
      - remote.md
      - federated.md
      - federated-methods.md
      - federated-privacy.md
      - federate.md
      - federated-workers.md
      - workers.md
      - relay.md
      - checking.md
      - policy.md
      - requests.md
      - release-log.md
      - gpu.md
  - Explanation:
      - secret-sharing.md
      - numbers.md
      - enforcement.md
      - security.md
      - gpu-design.md
      - architecture.md
  - Reference:
      - glossary.md
      - api.md
      - tensors.md
      - linalg.md
      - modules.md
      - flags.md
      - models.md
      - data.md
      - schemas.md
      - clients.md
      - federated-options.md
      - algorithms.md
      - config.md
      - formats.md
      - pysyft.md
      - crypten.md
      - benchmarks.md
