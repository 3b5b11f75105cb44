"""Paired data sets: finding the pairs in a folder, splitting them by scene, and caching them.

Start at `dataset.find_data_set`, which turns a folder into `Pair`s in one of three ways:

- it reads the `manifest` that `candle prepare` wrote;
- it follows the user's patterns or CSV file (`explicit`);
- it guesses from the names of files and folders (`guess`).

`results` matches a model's results with their ground truth, by the same guessing rule.
"""
