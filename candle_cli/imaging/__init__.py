"""Images as files, arrays and tensors: reading, writing, colour, resizing, flips and tiles."""
