"""The networks. They take tensors, and do no I/O and no autocast."""
