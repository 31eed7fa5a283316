"""Inference from Python: `mmground.GroundingInferencer` and its parts. Import each from its own module."""
