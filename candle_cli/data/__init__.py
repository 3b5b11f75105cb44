"""Finding, pairing, splitting and caching images."""
