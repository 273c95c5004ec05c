"""Measurements of snugfit and the libraries it is compared with: python -m benchmarks.

The pages in docs/explanation have the methods and the figures. CONTRIBUTING.md says how to run and render them.

A benchmark is a module with a line in `command/catalogue.py`. It has:

- `PARTS`, by name. Each takes a scratch folder and returns its figures, which `run` stores as one record.
- `BLOCKS`, by name. Each takes the figures of every stored part, and returns the Markdown that `render` puts between
  `<!-- benchmark NAME BLOCK -->` and `<!-- end -->` in the docs.

It may also have `FILES`, like `BLOCKS` but for whole files, written beside the page that has its blocks;
`add_options(parser)`, for options that every part then takes; and `run(names, **options)`, which yields each part's
name and figures where parts do not run in turn.
"""
