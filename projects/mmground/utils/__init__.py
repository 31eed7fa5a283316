"""Files, images, hardware and configs: what every other part may use. Nothing here imports torch at once."""
