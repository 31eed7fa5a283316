"""The parts of the toolkit that a config names in `custom_imports`."""
