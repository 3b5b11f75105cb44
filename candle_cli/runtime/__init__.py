"""Files, records, settings, threads, progress and devices."""
