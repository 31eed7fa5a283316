"""An export whose image encoder computes in int8."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from mmground.errors import GroundingError
from mmground.models import GroundingDetector
from mmground.toolkit.deploy.backends import int8_limit
from mmground.toolkit.deploy.export.model_file import lean_session, write_model
from mmground.toolkit.deploy.export.network import MAP
from mmground.toolkit.deploy.fast_stages import FLOORS, agreement
from mmground.toolkit.deploy.quantization.graph import Quantiser
from mmground.toolkit.deploy.tracing import Graph


@torch.no_grad()
def quantise_images(
    graph: Graph, model: GroundingDetector, batches: Sequence[Mapping[str, Tensor]], scratch: Path
) -> tuple[Graph, float]:
    """The graph, calibrated on all batches but the last, and how well its maps agree with the model's on that one."""
    names = [output.name for output in graph.model.graph.output]
    maps = [name for name in names if name.startswith(MAP)]
    quantiser = Quantiser(graph, int8_limit(), "image", maps)
    if not quantiser.pays:
        raise GroundingError("int8 would gain this small image encoder nothing; export it without --int8")
    graph = quantiser.quantise(batches[:-1])
    write_model(graph, scratch)
    outputs = lean_session(scratch)(batches[-1])
    score = agreement(outputs[-len(maps) :], model.extract_feat(batches[-1]["pixels"]))
    if score < FLOORS["image"]:
        raise GroundingError(
            f"in int8 the image encoder agrees with fp32 to {score:.1%}, under the floor of {FLOORS['image']:.0%}; "
            "nothing was written"
        )
    return graph, score
