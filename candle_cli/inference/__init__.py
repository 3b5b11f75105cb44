"""Running a model on photos of any size."""
