"""The frozen networks that guide a model: image encoders and the depth model."""
