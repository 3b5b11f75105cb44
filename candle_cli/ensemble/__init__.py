"""Blending the outputs of several models."""
