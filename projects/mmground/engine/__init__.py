"""The runner, the sampler and the parts of the optimisation."""

from mmground.engine.checkpoints import StepCheckpointHook, TrainedWeightsHook
from mmground.engine.ema import StepEMAHook
from mmground.engine.muon import MuonAdamW
from mmground.engine.optimizer import AutocastOptimWrapper, GroupOptimWrapperConstructor
from mmground.engine.runner import GroundingRunner
from mmground.engine.sampler import ImageGroupSampler
from mmground.engine.schedule import GroupLR
from mmground.engine.testing import GroundingTestLoop
from mmground.engine.training import ResumableTrainLoop

__all__ = [
    "AutocastOptimWrapper",
    "GroundingRunner",
    "GroundingTestLoop",
    "GroupLR",
    "GroupOptimWrapperConstructor",
    "ImageGroupSampler",
    "MuonAdamW",
    "ResumableTrainLoop",
    "StepCheckpointHook",
    "StepEMAHook",
    "TrainedWeightsHook",
]
