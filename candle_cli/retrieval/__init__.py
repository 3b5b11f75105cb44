"""Choosing the training pairs that resemble the test inputs."""
