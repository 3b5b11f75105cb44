"""CANDLE: a Restormer U-net with DINO guidance and colour-frequency refinement."""
