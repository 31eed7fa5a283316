"""Running the frozen encoders over whatever a store still lacks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from mmcv.transforms import Compose
from mmengine.dist import barrier, get_dist_info
from mmengine.logging import print_log
from tqdm import tqdm

from mmground.datasets.transforms import LoadGroundingImage, PackGroundingInputs
from mmground.engine.feature_cache.pipeline import Transform
from mmground.engine.feature_cache.store import FeatureStore
from mmground.models import GroundingDetector
from mmground.models.detector import PhraseVectors

Job = TypeVar("Job")


@dataclass
class ImageJob:
    """One photograph, by a sample that shows it, and the steps that prepare it."""

    path: str
    img_id: Any
    steps: Sequence[Transform]


def fill(
    store: FeatureStore,
    jobs: dict[str, Job],
    encode: Callable[[list[tuple[str, Job]]], None],
    batch_size: int,
    unit: str,
) -> None:
    """Encode the missing jobs. The ranks divide them, then each does what its own machine's disk still lacks."""
    rank, world_size = get_dist_info()
    for first, step, is_last in ((rank, world_size, False), (0, 1, True)):
        stored = store.stored_keys()
        missing = [job for job in itertools.islice(jobs.items(), first, None, step) if job[0] not in stored]
        if is_last and (damaged := [job for job in jobs.items() if job[0] in stored and not store.claim(job[0])]):
            print_log(f"{store.folder}: {len(damaged):,} damaged entries are encoded anew", "current")
            missing += damaged
        with tqdm(
            total=len(missing), desc="Filling the feature cache", unit=unit, disable=not missing or rank > 0
        ) as bar:
            for start in range(0, len(missing), batch_size):
                batch = missing[start : start + batch_size]
                with torch.no_grad():
                    encode(batch)
                bar.update(len(batch))
        barrier()


def encode_images(model: GroundingDetector, store: FeatureStore, jobs: list[tuple[str, ImageJob]]) -> None:
    """Store the backbone's maps, channels last. Only images of one size run together, so nothing is padded."""
    packed = []
    for key, job in jobs:
        pipeline = Compose([LoadGroundingImage(), *job.steps, PackGroundingInputs()])
        packed.append((key, job, pipeline({"img_path": job.path, "img_id": job.img_id, "text": ""})["inputs"]))
    for _, run in itertools.groupby(packed, lambda item: item[2].shape):
        keys, group, pixels = zip(*run, strict=True)
        inputs = model.data_preprocessor({"inputs": list(pixels), "data_samples": None})["inputs"]
        maps = model.backbone(inputs)
        for row, (key, job) in enumerate(zip(keys, group, strict=True)):
            store.write(key, [level[row].permute(1, 2, 0) for level in maps], job.path)


def encode_texts(model: GroundingDetector, store: FeatureStore, jobs: list[tuple[str, tuple[str, str]]]) -> None:
    """Store the features of each (text, name of its sample), without padding."""
    texts, names = zip(*(job for _, job in jobs), strict=True)
    tokens = model.tokenizer(texts, names)
    features = model.run_language_model(tokens).cpu()
    for (key, _), name, row, is_token in zip(jobs, names, features, tokens.is_token, strict=True):
        store.write(key, [row[is_token]], name)


def encode_phrases(vectors: PhraseVectors, store: FeatureStore, jobs: list[tuple[str, str]]) -> None:
    """Store the vector of each phrase."""
    for (key, text), vector in zip(jobs, vectors.vectors_of([text for _, text in jobs]), strict=True):
        store.write(key, [vector], f"the phrase {text!r}")
