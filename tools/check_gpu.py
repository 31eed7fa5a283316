"""Train, test and run both papers' models on this machine's GPUs, with no download. Run it as check_gpu.sh."""

import argparse
import contextlib
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from transformers import AutoConfig, PreTrainedTokenizerFast

from mmground import GroundingError, GroundingInferencer
from mmground.errors import counted, report_errors_briefly
from mmground.models.tokenization import vocabulary_backend
from mmground.pictures import scenes
from mmground.toolkit.model_zoo.loading import load_config
from mmground.utils.configs import innermost_dataset
from mmground.utils.hardware import has_bf16

TOOLS = Path(__file__).resolve().parent
PAPERS = {  # the paper's config, its shared-image variant, and the kind of captions
    "DQ-DETR": ("dq-detr_r50_4xb4-24e_flickr30k", "dq-detr_r50_shared-image_4xb4-24e_flickr30k", "phrases"),
    "ReSC": ("resc_base_refcoco", "resc_base_shared-image_refcoco", "referring"),
}
TEXT_ENCODERS = {  # their shapes, where those differ from the defaults of transformers
    "FacebookAI/roberta-base": dict(model_type="roberta", max_position_embeddings=514, type_vocab_size=1),
    "google-bert/bert-base-uncased": dict(model_type="bert"),
}
TEST_IMAGES, CAPTIONS_PER_SCENE, TOLERANCE = 4, 4, 0.05


class OutOfTime(BaseException):
    """Not an `Exception`, which the fast path would take for the failure of one of its back ends."""


def write_text_encoder(name: str, folder: Path, num_layers: int) -> None:
    """A model folder of the named encoder's shapes, with no weights, and with a tokenizer for the scenes' words."""
    AutoConfig.for_model(**TEXT_ENCODERS[name], num_hidden_layers=num_layers, pad_token_id=0).save_pretrained(folder)
    scenes.generate(folder / "scenes", 50, seed=0)
    records = map(json.loads, (folder / "scenes" / scenes.ANNOTATIONS).read_text().splitlines())
    words = sorted({word for record in records for word in re.findall("[a-z]+", record["text"].lower())})
    PreTrainedTokenizerFast(tokenizer_object=vocabulary_backend(words), pad_token="[PAD]").save_pretrained(folder)


def shrink_images(node: Any) -> None:
    """Give each resize in a config's pipelines a size that a CPU takes in a moment."""
    if isinstance(node, dict):
        small = dict(scale=(96, 96), scales=[(96, 96)], size=96, min_size=64)
        node.update({key: value for key, value in small.items() if key in node})
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        shrink_images(child)


@dataclass
class Trial:
    """One paper's checks. Each returns its findings, or raises."""

    name: str
    kind: str
    folder: Path
    device: str
    steps: int

    @cached_property
    def config(self) -> Path:
        """The config on scenes, with random weights, and a log line for each step."""
        options = {"model.init_cfg": None, "randomness.seed": 0, "train_cfg.max_epochs": 1}
        hooks = {"logger.interval": 1, "checkpoint.save_optimizer": False, "checkpoint.save_best": None}
        cfg = load_config(self.name, options | {f"default_hooks.{key}": value for key, value in hooks.items()})
        cfg.model.backbone.pop("init_cfg", None)
        encoder = self.folder / "text_encoder"
        write_text_encoder(cfg.model.language_model.name, encoder, num_layers=12 if self.device == "cuda" else 4)
        cfg.model.language_model.update(name=str(encoder), pretrained=False)
        cfg.log_processor.window_size = 1
        training_images = math.ceil(self.steps * cfg.train_dataloader.batch_size / CAPTIONS_PER_SCENE)
        for split, count in (("train", training_images), ("val", TEST_IMAGES), ("test", TEST_IMAGES)):
            dataset = dict(type="ShapesDataset", data_root=str(self.folder), kind=self.kind, num_images=count)
            dataset["pipeline"] = innermost_dataset(cfg, f"{split}_dataloader")["pipeline"]
            cfg[f"{split}_dataloader"].dataset = dict(dataset, split=split, test_mode=split != "train")
            if self.device == "cpu":
                shrink_images(cfg[f"{split}_dataloader"].dataset)
        cfg.dump(str(path := self.folder / "config.py"))
        return path

    @property
    def weights(self) -> Path:
        return self.folder / "train-1-fp32/epoch_1.pth"

    def train(self, ranks: int, amp: bool, keeps_weights: bool = False) -> str:
        """An epoch and a validation."""
        work = self.folder / f"train-{ranks}-{'amp' if amp else 'fp32'}"
        options = ["--amp"] if amp else []
        options += [] if keeps_weights else ["--cfg-options", "default_hooks.checkpoint=None"]
        host_peak = self._launch(work, "dist_train.sh", self.config, ranks, *options)
        (log,) = work.glob("*/vis_data/scalars.json")
        loader = Config.fromfile(self.config).train_dataloader
        captions = loader.batch_size * (1 if "batch_sampler" in loader else ranks)  # ReSC's is a total batch
        steps = [row for row in map(json.loads, log.read_text().splitlines()) if "loss" in row]
        if not math.isfinite(steps[-1]["loss"]):
            raise RuntimeError(f"the last loss is {steps[-1]['loss']}")
        seconds = statistics.median(row["time"] for row in steps[len(steps) // 3 :])
        peak = max(row["memory"] for row in steps) if self.device == "cuda" else host_peak
        losses = f"loss {steps[0]['loss']:.1f} to {steps[-1]['loss']:.1f}"
        return f"{captions / seconds:.1f} captions a second, {losses}, peak {peak:,} MB a rank"

    def test(self, ranks: int) -> str:
        work = self.folder / "test"
        self._launch(work, "dist_test.sh", self.config, self.weights, ranks)
        (scores,) = work.glob("*/*.json")
        return f"{len(json.loads(scores.read_text())) - 2} scores"  # beside two timings

    def answer(self, fast: bool) -> str:
        """The time of an answer on a new image, and how far the best scores lie from those of a CPU."""
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        scores, seconds = self._best_scores(self.device, fast)
        if not (difference := np.abs(scores - self._cpu_scores).max()) <= TOLERANCE:
            raise RuntimeError(f"a score differs from the CPU's by {difference:.3f}")
        memory = f", peak {torch.cuda.max_memory_allocated() >> 20:,} MB" if self.device == "cuda" else ""
        return f"{1000 * seconds:.0f} ms an answer, scores within {difference:.4f} of the CPU's{memory}"

    @cached_property
    def _cpu_scores(self) -> np.ndarray:
        return self._best_scores("cpu", fast=False)[0]

    def _best_scores(self, device: str, fast: bool) -> tuple[np.ndarray, float]:
        scores, times = [], []
        scenes.generate(self.folder / "asked", 6, seed=3)
        with (self.folder / "answers.log").open("a") as log, contextlib.redirect_stderr(log):
            inferencer = GroundingInferencer(self.config, self.weights, device, fast=fast)
            for image in sorted((self.folder / "asked").glob("*.png")):
                start = time.perf_counter()
                result = inferencer(image, "the red circle", threshold=0)
                times.append(time.perf_counter() - start)
                scores.append(result["predictions"][0]["predictions"][0]["score"])
        return np.array(scores), statistics.median(times[2:])

    def _launch(self, work: Path, script: str, *arguments: Any) -> int:
        """Run a script, and return the megabytes of host memory that its largest process took."""
        command = ["bash", TOOLS / script, *arguments, "--work-dir", work, "--device", self.device]
        with (
            work.with_suffix(".log").open("w") as log,
            subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
        ):
            try:
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    raise RuntimeError(f"see {log.name}")
                return usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
            finally:
                process.terminate()  # the launcher then ends its ranks


def checks(trial: Trial, shared: Trial, ranks: int) -> dict[str, Callable[[], str]]:
    several = {"train, 2 ranks, AMP": partial(trial.train, 2, amp=True)} if ranks > 1 else {}
    return {
        "train, 1 rank, fp32": partial(trial.train, 1, amp=False, keeps_weights=True),
        "train, 1 rank, AMP": partial(trial.train, 1, amp=True),
        **several,
        "shared images, fp32": partial(shared.train, 1, amp=False),
        "shared images, AMP": partial(shared.train, 1, amp=True),
        f"test, {counted(ranks, 'rank')}": partial(trial.test, ranks),
        "answer": partial(trial.answer, fast=False),
        "answer, --fast": partial(trial.answer, fast=True),
    }


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="check_gpu.sh", description=__doc__.partition(" Run it")[0])
    parser.add_argument("--cpu", action="store_true", help="try the checks themselves, on the CPU with small images")
    parser.add_argument("--steps", type=int, help="of a one-rank training run (default: 30, and 4 with --cpu)")
    parser.add_argument("--minutes", type=float, default=9, help="when to stop (default: 9)")
    args = parser.parse_args()
    report_errors_briefly()
    if not args.cpu and not torch.cuda.is_available():
        raise GroundingError(f"torch {torch.__version__} finds no CUDA GPU; --cpu tries the checks without one")
    device, ranks = ("cpu", 2) if args.cpu else ("cuda", min(torch.cuda.device_count(), 2))
    os.makedirs("work_dirs", exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="check_gpu_", dir="work_dirs")).absolute()
    print(f"{'CPU' if args.cpu else torch.cuda.get_device_name()}, torch {torch.__version__}. The logs go to {folder}")
    if args.cpu and not has_bf16():
        print("This CPU has no bfloat16 instructions, so the AMP checks train in fp32.")
    if ranks == 1:
        print("There is one GPU, so two ranks are not checked.")

    plan, steps = [], args.steps or (4 if args.cpu else 30)
    for paper, (*configs, kind) in PAPERS.items():
        trial, shared = (Trial(name, kind, folder / name, device, steps) for name in configs)
        plan += [(paper, name, check) for name, check in checks(trial, shared, ranks).items()]
    deadline, failures = time.monotonic() + 60 * args.minutes, 0
    for paper, name, check in sorted(plan, key=lambda item: "--fast" in item[1]):  # compiling may take minutes
        try:
            with until(deadline):
                outcome = check()
        except OutOfTime:
            outcome, failures = "NOT FINISHED: raise --minutes", failures + 1
        except Exception as error:
            outcome, failures = f"FAILED: {error}", failures + 1
        print(f"{paper:<8} {name:<20} {outcome}", flush=True)
    print(f"{failures} of {len(plan)} checks did not pass." if failures else f"All {len(plan)} checks passed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
