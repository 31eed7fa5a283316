"""The `custom_imports` of d40b246's refcoco-masks.py, and of its copies and dumps, name this module."""

import mmground.toolkit.inference.mask_hook  # noqa: F401
