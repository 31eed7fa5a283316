"""Remedies for faults of the OpenMMLab stack, one module each. None acts where its fault is absent.

`GroundingRunner` calls the ones that concern a run: `cpu_ranks`, `allocator` and `interrupts`. `after_import` lists
those that change a module of the stack. This package is imported at interpreter start-up, so it imports nothing itself.
"""


def start_up() -> None:
    """What must be in place before mim or mmdet is imported. `mmground.pth` calls it, and it imports neither."""
    from mmground.compat import after_import, first_use, missing_ops

    after_import.install()
    first_use.install()
    missing_ops.install()


def apply() -> None:
    """Make mmdet's models importable and mmengine's checkpoints loadable. Calling it again changes nothing."""
    start_up()

    from mmground.compat import safe_globals

    safe_globals.install()
