"""Devices, threads, progress, settings, and the import of a user's code."""
