"""Reading, writing and describing checkpoints. Start at `checkpoint.open_checkpoint`."""
