"""The command `python -m torchact.hf`. Nothing in this package is a public interface.

`main` runs the stages in order. `arguments` parses the command line, `loading` loads the model and
`batches` builds its inputs. `comparison` runs the stock and the patched model: `reference` measures
their errors, and `tolerance` bounds those. `timing` benchmarks both on a GPU, and `listing` prints
the source code that a patched module runs. `console` formats progress, errors and tables.
"""
