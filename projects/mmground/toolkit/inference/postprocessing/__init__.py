"""Post-processing that works on any model's predictions. Only `masks` imports torch."""
