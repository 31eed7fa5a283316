"""The runner, its loops and hooks, and the parts of the optimisation."""

from mmground.engine.checkpoints import StepCheckpointHook, TrainedWeightsHook
from mmground.engine.ema import StepEMAHook
from mmground.engine.muon import MuonAdamW
from mmground.engine.optimizer import AutocastOptimWrapper, GroupOptimWrapperConstructor
from mmground.engine.runner import GroundingRunner
from mmground.engine.scheduler import GroupLR
from mmground.engine.test_loop import GroundingTestLoop
from mmground.engine.train_loop import ResumableIterLoop, ResumableTrainLoop
from mmground.engine.validation import ValLossHook

__all__ = [
    "AutocastOptimWrapper",
    "GroundingRunner",
    "GroundingTestLoop",
    "GroupLR",
    "GroupOptimWrapperConstructor",
    "MuonAdamW",
    "ResumableIterLoop",
    "ResumableTrainLoop",
    "StepCheckpointHook",
    "StepEMAHook",
    "TrainedWeightsHook",
    "ValLossHook",
]
