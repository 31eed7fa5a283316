"""The runner that every config names, so that what must hold in every run also holds under mmdet's own scripts."""

import copy
import functools
import os
import pkgutil
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmdet.registry import LOOPS, RUNNERS
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import barrier, broadcast_object_list, master_only
from mmengine.model import is_model_wrapper
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.data import IterableDataset

from mmground.compat import allocator, cpu_ranks, interrupts
from mmground.datasets.sampler import check_sources, in_epochs, one_pass, sampler_of
from mmground.engine.optimizer import AutocastOptimWrapper, name_groups
from mmground.engine.overflow import OverflowHook
from mmground.engine.preflight import check_run, unused_stages, with_true_labels
from mmground.engine.scheduler import GroupLR
from mmground.engine.settings_check import check_encoders, check_settings
from mmground.engine.train_loop import ResumableIterLoop, ResumableTrainLoop, SeededLoop
from mmground.engine.validation import BroadcastBuffersHook
from mmground.engine.work_folder import WorkFolder
from mmground.errors import GroundingError, first_line, report_errors_briefly
from mmground.models import hub
from mmground.models.weights import load_state, load_weights, read_checkpoint, unwrapped
from mmground.utils import hardware
from mmground.utils.catalog import NO_WEIGHTS, weights_path
from mmground.utils.config_upgrade import upgrade_config
from mmground.utils.configs import PlainConfig, config_in_file, import_parts
from mmground.utils.files import atomic_path

_RESUMABLE = {EpochBasedTrainLoop: ResumableTrainLoop, IterBasedTrainLoop: ResumableIterLoop}


def _owns_process(env_cfg: dict[str, Any]) -> bool:
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).absolute()
    return env_cfg.get("owns_process", script.match("tools/train.py") or script.match("tools/test.py"))


def _config_to_run(cfg: Any) -> Any:
    """An upgraded copy, since mmdet's scripts read stored configs as they are. Its dump keeps users' class names."""
    if isinstance(model := cfg.get("model"), dict) and model.get("type") == "DetTTAModel":
        raise GroundingError(
            "--tta: mmdet's test-time augmentation drops the text and mirrors the image, which makes "
            '"left" and "right" wrong; test without it'
        )
    cfg = copy.deepcopy(cfg)
    upgrade_config(cfg)
    import_parts(cfg, getattr(cfg, "filename", None) or "the config")
    if "tested" in cfg:
        cfg = pkgutil.resolve_name(cfg["tested"]["type"])(cfg)
    if not cfg.get("class_prompts"):
        return cfg
    return PlainConfig(cfg.to_dict(), cfg.text, cfg.filename) if isinstance(cfg, Config) else PlainConfig(cfg)


def _finite(loop: BaseLoop, loader_name: str) -> BaseLoop:
    if not isinstance(loop.dataloader.dataset, IterableDataset):
        one_pass(
            sampler_of(loop.dataloader), loader_name, "use ImageGroupSampler or DefaultSampler, with shuffle=False"
        )
    return loop


@RUNNERS.register_module()
class GroundingRunner(Runner):
    """mmengine's `Runner` with strict weight loading, safe resuming and CPU support.

    - Several ranks and `--amp` work without a GPU.
    - Weights are read safely and must fit, apart from the prefixes in the config's `weight_keys`. They may be a
      .safetensors file or the name of a bundled model.
    - `auto_scale_lr` counts gradient accumulation, and a total batch other than its `base_batch_size` is reported.
    - `activation_checkpointing` also trains layers whose inputs are frozen.
    - With `feature_cache` in the config, training and validation read the frozen encoders' stored outputs.
    - A run changes only its own checkpoints, in its own folder, and only a whole file is one: see `WorkFolder`.
    - The log says what is frozen, and data that cannot be trained on or scored is refused before the first step.
    - Several ranks also train a backbone with stages that nothing reads.
    - A benchmark's config has no model. The function that its `tested.type` names adds that of the checkpoint.
    - In mixed precision, a step that overflows is skipped and counted.
    - A resumed run goes on at the same sample, and repeats an uninterrupted one: see `SeededLoop`.
    - An endless sampler is cut into epochs where the run counts those, and refused in validation and tests.
    - Every rank validates with the buffers that the checkpoint holds.
    - Under mmdet's scripts or ours, bad input ends the run with one message and status 2, and a CPU run tunes the
      allocator. Another program opts in with `env_cfg.owns_process=True`.
    """

    _has_initial_weights = _is_starting = False
    _resumed_from: Path | None = None
    _work_folder: WorkFolder
    _train_dataloader: Any
    _val_dataloader: Any
    _test_dataloader: Any

    @classmethod
    def from_cfg(cls, cfg: Any) -> "GroundingRunner":
        if _owns_process(cfg.get("env_cfg") or {}):
            report_errors_briefly()
        try:
            os.makedirs(cfg["work_dir"], exist_ok=True)
            tempfile.TemporaryFile(dir=cfg["work_dir"]).close()
        except OSError as error:
            raise GroundingError(f"{cfg['work_dir']}: cannot write to the work folder: {error.strerror}") from None
        return super().from_cfg(_config_to_run(cfg))

    @property
    def bare_model(self) -> Any:
        """The model without its distributed wrapper."""
        return unwrapped(self.model)

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        cpu_ranks.start(self.launcher, env_cfg.get("dist_cfg", {}).get("timeout"))
        super().setup_env(env_cfg)
        if _owns_process(env_cfg):
            if cpu_ranks.is_needed():
                allocator.keep_large_blocks()
            report_errors_briefly()  # after the process group, whose own exception hook would swallow the message

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return model.to(get_device())  # it can only be tested, and DDP refuses it
        if self.distributed and not is_model_wrapper(model):
            if cpu_ranks.is_needed() and self.cfg.pop("sync_bn", None):
                self.logger.warning("sync_bn needs GPUs; each rank keeps batch statistics of its own")
            if unused := unused_stages(model.to(get_device())):
                self.logger.info(f"No output depends on {', '.join(unused)}, so find_unused_parameters is on")
                self.cfg.find_unused_parameters = True
                model_wrapper_cfg = model_wrapper_cfg and {**model_wrapper_cfg, "find_unused_parameters": True}
            model_wrapper_cfg = cpu_ranks.wrapper_cfg(model_wrapper_cfg, self.cfg.get("find_unused_parameters", False))
        return super().wrap_model(model_wrapper_cfg, model)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        if isinstance(visualizer, dict):  # mmengine shares one by name, so a second run would log to the first's folder
            visualizer = {**visualizer, "name": f"{visualizer.get('name', 'visualizer')}:{self.log_dir}"}
        return super().build_visualizer(visualizer)

    def train(self) -> nn.Module:
        self._work_folder = WorkFolder(self.work_dir, self.hooks)
        with ExitStack() as stack:
            outcome: list[Any] = [None]
            if self.rank == 0:
                try:
                    self._work_folder.claim(stack)
                except GroundingError as error:
                    outcome = [error]
                except OSError as error:
                    outcome = [GroundingError(f"{error.filename}: cannot write checkpoints here: {error.strerror}")]
            broadcast_object_list(outcome)
            if outcome[0] is not None:
                raise outcome[0]
            if self._resume and self._load_from is None and not self._has_loaded:
                self._find_start()
            if self._load_from is not None and not self._has_loaded:
                weights_path(self._load_from)  # refuse a wrong path before the data is read
            self._recompute_activations()
            self._is_starting = True
            try:
                return super().train()
            except RuntimeError as error:
                if not str(error).startswith("Expected to have finished reduction"):  # DDP's, a step later
                    raise
                trained = [name for name, weight in self.bare_model.named_parameters() if weight.requires_grad]
                numbers = re.search(r"did not receive grad for rank \d+: ([\d ]+)", str(error))
                example = f", such as {trained[int(numbers[1].split()[0])]}" if numbers else ""
                raise GroundingError(
                    f"the loss does not depend on some trainable weights{example}, which several ranks cannot "
                    "train with; freeze or remove them, or set find_unused_parameters=True"
                ) from None

    def _recompute_activations(self) -> None:
        """Without re-entry: mmengine's and mmdet's own way gives no gradient behind a frozen part, and trips DDP."""
        names = self.cfg.pop("activation_checkpointing", None) or []
        modules = [self.bare_model.get_submodule(name) for name in ([names] if isinstance(names, str) else names)]
        for module in self.bare_model.modules():
            if type(module).__module__.startswith("mmdet.") and getattr(module, "with_cp", False):
                is_block = not any(getattr(inner, "with_cp", False) for inner in list(module.modules())[1:])
                modules += [module] if is_block else []
        for module in modules:
            vars(module).update({"with_cp": False} if type(module).__module__.startswith("mmdet.") else {})
            module.forward = functools.partial(recompute, module.forward, use_reentrant=False)

    def load_or_resume(self) -> None:
        super().load_or_resume()
        if self._is_starting:  # only now, so that a run which cannot start moves nothing
            self._is_starting = False
            val = self.val_dataloader.dataset if self._val_loop is not None else None
            rates = getattr(self.optim_wrapper, "group_names", ())
            check_run(self.bare_model, self.train_dataloader.dataset, val, rates, self.logger)
            if isinstance(self.optim_wrapper, (AmpOptimWrapper, AutocastOptimWrapper)):
                self.register_hook(OverflowHook())
            if self.distributed:
                self.register_hook(BroadcastBuffersHook())
            barrier()  # every rank has read its checkpoint
            if self.rank == 0:
                for kept in self._work_folder.make_room(self._resumed_from, self.iter, len(self.train_dataloader)):
                    self.logger.warning(f"The checkpoints that this run would write over are kept in {kept}")
                self._work_folder.adopt(self.message_hub.runtime_info)

    @master_only
    def dump_config(self) -> None:
        """Record the settings in the work folder, but never over the file that they were read from."""
        dump = Path(self.work_dir, os.path.basename(self.cfg.filename or f"{self.timestamp}.py"))
        if not (self.cfg.filename and dump.resolve() == Path(self.cfg.filename).resolve()):
            with atomic_path(dump) as path:
                self.cfg.dump(str(path))

    @master_only
    @interrupts.held()
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._train_loop, SeededLoop):
            self.message_hub.update_info("data_order", self._train_loop.data_order())
        if "://" in str(out_dir):
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        try:
            with atomic_path(Path(out_dir, filename)) as path:
                super().save_checkpoint(out_dir, path.name, *args, **kwargs)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise GroundingError(f"{Path(out_dir, filename)}: cannot write the checkpoint: {cause}") from None

    def _find_start(self) -> None:
        """Settle what a bare `--resume` starts from."""
        newest = self._work_folder.newest_whole()
        self._load_from = newest and str(newest)
        if self._load_from is None:
            self._resume = False
            if self.cfg.filename and Path(self.cfg.filename).is_file():  # `--resume` has erased `load_from`
                self._load_from = config_in_file(self.cfg.filename).get("load_from")
            start = self._load_from or "the config's initial weights"
            self.logger.warning(f"{self.work_dir} holds no checkpoint to resume; training starts from {start}")

    def _init_model_weights(self) -> None:
        if not (self._has_initial_weights or self._has_loaded):
            hub.fetch_start_weights(self.bare_model)
            super()._init_model_weights()
        self._has_initial_weights = True

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, dict) and get_device() in ("cpu", "mps"):  # torch would warn that it cannot pin
            dataloader = {**dataloader, "pin_memory": False}
        loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        check_sources(sampler_of(loader))
        return loader

    def build_train_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        if isinstance(loop, BaseLoop):
            return loop
        self._train_dataloader = self._prepared(self._train_dataloader)
        kind = loop.get("type") or (EpochBasedTrainLoop if loop["by_epoch"] else IterBasedTrainLoop)
        kind = LOOPS.get(kind) if isinstance(kind, str) else kind
        if isinstance(kind, type) and issubclass(kind, EpochBasedTrainLoop):
            self._train_dataloader = in_epochs(self._train_dataloader)
        if kind in _RESUMABLE:
            loop = {key: value for key, value in loop.items() if key != "by_epoch"} | {"type": _RESUMABLE[kind]}
        return super().build_train_loop(loop)

    def build_val_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        if not isinstance(loop, BaseLoop):
            self._val_dataloader = self._prepared(self._val_dataloader)
        return _finite(super().build_val_loop(loop), "val_dataloader")

    def build_test_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        dataset = self._test_dataloader.get("dataset") if isinstance(self._test_dataloader, dict) else None
        if isinstance(dataset, dict) and dataset.get("type") == "ConcatDataset":
            dataset.pop("pipeline", None)  # inherited from a `GroundingSplits`
        self._test_dataloader = with_true_labels(self._test_dataloader, self.bare_model)
        return _finite(super().build_test_loop(loop), "test_dataloader")

    def _prepared(self, dataloader: Any) -> Any:
        dataloader = with_true_labels(dataloader, self.bare_model)
        if not self.cfg.get("feature_cache") or not isinstance(dataloader, dict):
            return dataloader
        from mmground.engine.feature_cache import with_feature_cache

        if not self._has_initial_weights:  # the cache is filled before mmengine would come to the weights
            self._init_model_weights()
            if self._load_from is not None and not self._has_loaded:
                load_weights(self.bare_model, weights_path(self._load_from), **self._weight_keys())
        return with_feature_cache(dataloader, self.bare_model, self.cfg)

    def build_optim_wrapper(self, optim_wrapper: Any) -> OptimWrapper:
        if isinstance(optim_wrapper, dict) and optim_wrapper.get("type") == "AmpOptimWrapper" and cpu_ranks.is_needed():
            kept = {key: value for key, value in optim_wrapper.items() if key not in ("loss_scale", "dtype")}
            if hardware.has_bf16():
                self.logger.info("Mixed precision on a CPU uses bfloat16 and no loss scale.")
                optim_wrapper = {**kept, "type": "mmdet.AutocastOptimWrapper"}
            else:
                self.logger.info("This CPU has no bfloat16 instructions, so training stays in float32.")
                optim_wrapper = {**kept, "type": "OptimWrapper"}
        return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        items = scheduler if isinstance(scheduler, list) else [scheduler]
        names = [name for item in items if isinstance(item, dict) for name in item.get("groups") or ()]
        if names and not hasattr(self.optim_wrapper, "group_names"):
            name_groups(self.optim_wrapper, self.bare_model, names)
        built = super().build_param_scheduler(scheduler)
        for item in built:
            if isinstance(item, GroupLR):
                item.fit(self.max_iters, len(self.train_dataloader))
        return built

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: dict[str, Any] | None = None) -> None:
        base = (auto_scale_lr or {}).get("base_batch_size")
        if auto_scale_lr is None or base is None:
            super().scale_lr(optim_wrapper, auto_scale_lr)
            return
        loader = self.train_dataloader
        batch = loader.batch_size or loader.batch_sampler.batch_size
        accumulation = getattr(optim_wrapper, "_accumulative_counts", 1)
        total = self.world_size * batch * accumulation
        if total == base:
            return
        advice = "Change the batch size or optim_wrapper.accumulative_counts to match it, or pass --auto-scale-lr."
        if auto_scale_lr.get("enable"):
            advice = f"The learning rates are multiplied by {total / base:g}."
            for group in optim_wrapper.param_groups:
                group["lr"] *= total / base
        self.logger.warning(
            f"The total batch is {total} ({self.world_size} ranks x {batch} samples x {accumulation} accumulated), "
            f"but this config's recipe is for {base}. {advice}"
        )

    def _weight_keys(self) -> dict[str, Any]:
        keys = dict(self.cfg.get("weight_keys") or {})
        if not keys.keys() <= {"missing", "unexpected"}:
            raise GroundingError(f"weight_keys takes `missing` and `unexpected`, not {sorted(keys)}")
        return keys

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Load a file's weights. mmengine's other arguments have no say: `weight_keys` decides what must fit."""
        if filename == NO_WEIGHTS:
            if not getattr(self.bare_model, "comes_trained", False):
                raise GroundingError(f"{type(self.bare_model).__name__} has no weights of its own; give a checkpoint")
            self._has_loaded = True
            return {}
        checkpoint = read_checkpoint(weights_path(filename))
        if self._resume and not {"meta", "message_hub"} <= checkpoint.keys():
            raise GroundingError(f"{filename}: these are bare weights and cannot be resumed; use them as `load_from`")
        if self._resume and "optimizer" not in checkpoint:
            self.logger.warning(f"{filename} holds no optimiser state, so the optimiser starts afresh")
        if self._resume or not self._is_starting:
            check_settings(checkpoint, self.cfg, filename)
        if isinstance(checkpoint.get("meta"), dict):
            checkpoint["meta"].pop("config", None)  # `Runner.resume` would execute it
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_state(self.bare_model, checkpoint["state_dict"], filename, **self._weight_keys())
        if not self._is_starting:
            check_encoders(self.bare_model, weights_path(filename))
        self._has_loaded = True
        self.logger.info(f"Loaded the weights of {filename}")
        return checkpoint

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        self._resume = True
        super().resume(filename, *args, **kwargs)
        self._resumed_from = weights_path(filename)
        loop = self.train_loop
        if isinstance(loop, SeededLoop) and not loop.restore(self.message_hub.get_info("data_order", {})):
            self.logger.warning(
                f"{filename} does not record a place in an epoch of this length on {self.world_size} ranks, so epoch "
                f"{loop.epoch + 1} runs from its start, which is iteration {loop.iter} of the schedule"
            )
        for scheduler in self.param_schedulers or []:
            if isinstance(scheduler, GroupLR):
                scheduler.seek(loop.iter)
