"""The commands `score`, `evaluate` and `figure`.

`score.py` and `evaluate.py` turn their arguments into `Source`s of results. `measure.compare`
checks and scores those, and returns a `Comparison`. `text.py`, `table.py` and `page.py` show it.
"""
