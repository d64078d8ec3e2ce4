"""`python -m benchmarks` measures; `python -m benchmarks.report` writes the figures into docs/."""
