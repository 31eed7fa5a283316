"""The texts that the open models train on, made by rule from labelled boxes and from what a frozen detector sees."""
