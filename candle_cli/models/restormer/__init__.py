"""Restormer's transformer block (Zamir et al., 2022)."""
