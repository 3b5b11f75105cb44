"""Images as arrays and tensors: reading, writing, colour, resizing, flips and tiles."""
