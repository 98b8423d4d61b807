site_name: ranklink
site_dir: build/site
theme: readthedocs
strict: true
exclude_docs: "*.py"
hooks: [docs/generate.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [clients]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            show_attribute_values: false
            members_order: source
            inherited_members: true
            filters: ["!^_", "!^(about|of|reworded|fault_fields|from_fault)$"]

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/installing.md
      - guides/channels.md
      - guides/collectives.md
      - guides/devices.md
      - guides/pytorch.md
      - guides/frameworks.md
      - guides/failures.md
      - guides/slow-jobs.md
      - guides/recovery.md
      - guides/weights.md
      - guides/launchers.md
      - guides/operations.md
      - guides/monitoring.md
      - guides/rdma.md
      - guides/ascend.md
      - guides/rank-tables.md
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/settings.md
      - reference/environment.md
      - reference/grpc.md
      - reference/security.md
      - wire.md
      - glossary.md
  - performance.md
  - architecture.md
