"""Remedies for faults of the OpenMMLab stack, one module each. None acts where its fault is absent.

`apply` installs those that any program needs. `GroundingRunner` calls the ones that concern a run: `cpu_ranks`,
`allocator` and `interrupts`. This package is imported at interpreter start-up, so it imports nothing itself.
"""


def apply() -> None:
    """Make mmdet's models importable and mmengine's checkpoints loadable. Calling it again changes nothing."""
    from mmground.compat import missing_ops, safe_globals

    missing_ops.install()
    safe_globals.install()
