"""Synthetic light: lamps, the camera, scenes, the renderer, and the data sets made of them."""
