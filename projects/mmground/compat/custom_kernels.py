"""Fault: on a GPU, transformers 5.27 fetches kernels from the hub, and 4.49 compiles one for Grounding DINO.

Remedy: load models with PyTorch's own operations alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

from transformers import PreTrainedModel

_ASKS_FOR_A_COMPILER = "transformers.models.grounding_dino.modeling_grounding_dino.is_ninja_available"


@contextmanager
def declined(model_type: str) -> Iterator[dict[str, bool]]:
    """Call `from_pretrained` inside this block, with the arguments that it gives."""
    compiles = model_type == "grounding-dino"
    with mock.patch(_ASKS_FOR_A_COMPILER, return_value=False, create=True) if compiles else nullcontext():
        yield {"use_kernels": False} if hasattr(PreTrainedModel, "use_kernels") else {}
