"""DenseSR (Lin et al., 2025)."""
