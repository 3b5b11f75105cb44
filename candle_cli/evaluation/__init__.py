"""Ranking checkpoints and inference settings on a validation split."""
