site_name: paddle_lr
use_directory_urls: false # So that site/index.html opens without a server.
exclude_docs: |
  *.py
  __pycache__/
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false # The fonts would come from the network.
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3, slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/signatures.py]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            filters: ["!^_", "!^on_", "!^as_warning$", "!^(label|set_run|stage_state|loop_watch)$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - 教程（简体中文）: tutorial.zh-CN.md
  - Guides:
      - guides/suites.md
      - 从八卡到单卡（简体中文）: guides/suites.zh-CN.md
      - guides/schedule.md
      - guides/fine-tune.md
      - guides/optimizer.md
      - guides/average.md
      - guides/resume.md
      - guides/pre-train.md
      - guides/trainer.md
      - guides/own-loop.md
      - guides/devices.md
      - guides/shard.md
      - guides/check.md
      - guides/extend.md
  - Reference:
      - reference/glossary.md
      - reference/section.md
      - reference/groups.md
      - reference/schedulers.md
      - reference/catalogue.md
      - reference/phases.md
      - reference/finder.md
      - reference/optimizers.md
      - reference/run.md
      - reference/log.md
      - reference/data.md
      - reference/checkpoints.md
      - reference/parallel.md
      - reference/trainers.md
      - reference/suites.md
      - reference/command.md
      - reference/api.md
      - reference/api-schedulers.md
      - reference/examples.md
      - reference/measurements.md
      - reference/platforms.md
      - reference/compatibility.md
