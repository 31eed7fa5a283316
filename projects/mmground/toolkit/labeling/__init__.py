"""Labelling photographs with a model, and writing and splitting the labels."""
