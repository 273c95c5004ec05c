"""Measurements of snugfit beside its peers: python -m benchmarks. docs/performance.md has the method and the figures.

A benchmark is a module with a line in `command/catalogue.py`. It has:

- `PARTS`, by name. Each takes a scratch folder and returns its figures, which `run` stores as one record.
- `BLOCKS`, by name. Each takes the figures of every stored part, and returns the Markdown that `render` puts between
  `<!-- benchmark NAME BLOCK -->` and `<!-- end -->` in the docs.

It may also have `FILES`, like `BLOCKS` but for whole files in docs/; `add_options(parser)`, for options that every part
then takes; and `run(names, **options)`, which yields each part's name and figures where parts do not run in turn.
"""
