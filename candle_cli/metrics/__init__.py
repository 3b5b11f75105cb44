"""Scores, and the conventions behind them."""
