"""The `score` and `evaluate` commands: from folders and checkpoints to tables of scores."""
