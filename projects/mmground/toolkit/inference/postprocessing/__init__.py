"""PostProcessing that work on any model's answers. Only `masks` imports torch."""
