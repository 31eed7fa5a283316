"""What labelling tools write and read: boxes with class names. An image is one sample, whose caption is the classes."""
