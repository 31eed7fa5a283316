"""Drawing phrases and their boxes with Pillow. Only `hook` and `visualizer` import torch."""
