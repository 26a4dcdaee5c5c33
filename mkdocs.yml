site_name: optax_mp
site_description: Exact, composable and fast 16-bit training for JAX
site_dir: out/site
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site.py]
watch: [README.md, optax_mp]

theme:
  name: material
  font: false  # so that the site loads nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_section_style: list

validation:
  anchors: warn
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn

nav:
  - index.md
  - Train in 16 bits:
      - tutorial.md
      - moving.md
      - frameworks.md
      - recipes.md
      - trainers.md
      - migrating.md
  - Make it fast, and fit a card:
      - speed.md
      - memory.md
      - devices.md
      - finetune.md
  - Look up:
      - autocast.md
      - chains.md
      - accumulation.md
      - clipping.md
      - muon.md
      - checkpoints.md
      - troubleshooting.md
      - reference.md
      - upgrading.md
  - Figures:
      - accelerators.md
      - performance.md
  - The project:
      - contributing.md
      - architecture.md
