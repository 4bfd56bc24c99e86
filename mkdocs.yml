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
            docstring_options: { warn_missing_types: false }

nav:
  - index.md
  - remote.md
  - Encrypted:
      - encrypted.md
      - numbers.md
      - modules.md
      - command.md
      - data.md
      - checkpoints.md
  - Federated:
      - federated.md
      - clients.md
      - federate.md
  - Deployment:
      - deployment.md
      - policy.md
      - federated-workers.md
      - gpu.md
      - security.md
  - Coming from elsewhere:
      - pysyft.md
      - crypten.md
  - Reference:
      - api.md
      - formats.md
      - benchmarks.md
      - architecture.md
