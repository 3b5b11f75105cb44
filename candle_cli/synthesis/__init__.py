"""Writing synthetic data sets."""
