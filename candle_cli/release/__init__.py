"""What a challenge finalist hands in: weights, code, an environment, a script and a fact sheet."""
