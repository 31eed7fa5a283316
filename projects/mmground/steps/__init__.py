"""Steps that work on any model's answers. Nothing here imports torch."""
