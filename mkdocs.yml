site_name: rl-toolkit
strict: true
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]
hooks:
  - docs/site.py
exclude_docs: site.py
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Guides: [tutorial.md, troubleshooting.md, family.md, sb3.md, pytorch.md]
  - Manual:
      - training.md
      - auto.md
      - environments.md
      - tensor-environments.md
      - atari.md
      - inside.md
      - reports.md
      - agents.md
      - continuous.md
      - exploration.md
      - goals.md
      - recurrent.md
      - offline.md
      - tables.md
      - estimates.md
      - games.md
      - teams.md
      - sets.md
      - settings.md
      - experiments.md
      - exporting.md
      - core.md
      - files.md
  - Reference:
      - reference/rl.md
      - reference/agents.md
      - reference/losses.md
      - reference/envs.md
      - reference/nn.md
      - reference/init.md
      - reference/optim.md
      - reference/results.md
  - Project: [platforms.md, performance.md, architecture.md, contributing.md]
not_in_nav: examples/*
