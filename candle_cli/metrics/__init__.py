"""Image quality metrics, and the protocols that fix their conventions."""
