"""What the metrics share: reading a data sample, and gathering the ranks' results by sample id."""

import pickle
import re
import zlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object
from mmengine.dist import is_main_process as is_main_rank
from mmengine.evaluator import BaseMetric

from mmground.errors import GroundingError
from mmground.formats.fields import located
from mmground.formats.mmdet_form import read_form
from mmground.formats.predictions import Predictions, to_array, to_line, write_predictions
from mmground.formats.records import whole_phrase
from mmground.scoring.samples import Sample, Truth, id_order
from mmground.spans import given_phrases


@dataclass(frozen=True, eq=False)
class ScoredSample:
    """One scored sample. `checksum` tells a sampler's duplicate from another sample under the same id."""

    dataset_name: str
    id: int | str
    checksum: int
    result: Any
    to_write: tuple[Predictions, str] | None


class GroundingMetric(BaseMetric):
    """A metric whose scores depend on neither the order of samples, the batch size nor the number of ranks.

    Samples of several `dataset_name`s are scored together, and each name apart under `NAME/`.

    Args:
        outfile: Also write the predictions there, for `mmground eval`. Several names get `STEM.NAME.jsonl` each.
        partial: Allow a loader that gives fewer samples than its dataset has; the scores are then under `partial/`.
        prefix: Goes before every name, with a slash.
        collect_device: Accepted as in mmdet. Results always travel over the process group.
    """

    default_prefix = ""

    def __init__(
        self, outfile: str | None = None, partial: bool = False, prefix: str | None = None, collect_device: str = "cpu"
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.outfile = outfile
        self.partial = partial

    @abstractmethod
    def reduce(self, sample: Sample) -> Any:
        """Score one sample.

        Args:
            sample: The ground truth and the predictions, in the image's original pixels.

        Returns:
            What `summarise` needs of the sample. It is pickled between the ranks, so keep it small.
        """

    @abstractmethod
    def summarise(self, results: list[Any]) -> dict[str, float]:
        """Combine the samples' results.

        Args:
            results: What `reduce` returned, once for each sample, in the order of the ids.

        Returns:
            The scores in percent, by name. Empty where they are undefined, as without a ground-truth box.
        """

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        for data_sample in data_samples:
            fields = data_sample if isinstance(data_sample, Mapping) else data_sample.to_dict()
            sample = _to_sample(fields)
            truth = sample.truth
            with located(f"sample {truth.id!r}"):
                result = self.reduce(sample)
            checksum = zlib.crc32(pickle.dumps(f"{fields.get('img_path')}{truth.text}") + truth.boxes.tobytes())
            to_write = (_with_spans(sample), truth.text) if self.outfile else None
            self.results.append(
                ScoredSample(str(fields.get("dataset_name") or ""), truth.id, checksum, result, to_write)
            )

    def evaluate(self, size: int) -> dict[str, float]:
        """Every rank scores everything, so that all of them return, or all of them raise."""
        rows = [row for part in all_gather_object(self.results) for row in part]
        self.results.clear()
        is_partial = len(rows) < size
        if is_partial and not self.partial:
            raise GroundingError(
                f"only {len(rows):,} of the {size:,} samples have predictions; set drop_last=False in the loader, "
                f"or partial=True in {type(self).__name__}"
            )
        prefix = (f"{self.prefix}/" if self.prefix else "") + ("partial/" if is_partial else "")
        return {prefix + name: value for name, value in self.compute_metrics(rows).items()}

    def compute_metrics(self, results: list[ScoredSample]) -> dict[str, float]:
        rows = _distinct(results)
        by_name = defaultdict(list)
        for row in rows:
            by_name[row.dataset_name].append(row)
        if self.outfile and is_main_rank():
            _write(Path(self.outfile), by_name)
        scores = self.summarise([row.result for row in rows]) if rows else {}
        if not scores:
            raise GroundingError(
                f"{type(self).__name__} is undefined: none of the {len(rows):,} samples has a ground-truth box"
            )
        for name in sorted(by_name) if len(by_name) > 1 else ():
            of_name = self.summarise([row.result for row in by_name[name]])
            scores.update({f"{name or 'unnamed'}/{key}": value for key, value in of_name.items()})
        return scores


def _distinct(rows: Sequence[ScoredSample]) -> list[ScoredSample]:
    """Each sample once, by id. Samplers pad the ranks with duplicates."""
    first: dict[tuple[str, int | str], ScoredSample] = {}
    for row in rows:
        if first.setdefault((row.dataset_name, row.id), row).checksum != row.checksum:
            raise GroundingError(
                f"the id {row.id!r} is repeated by different samples; give each joined dataset its own dataset_name"
            )
    return sorted(first.values(), key=lambda row: (id_order(row.id), row.dataset_name))


def _to_sample(fields: Mapping[str, Any]) -> Sample:
    if (sample_id := fields.get("img_id")) is None:
        raise GroundingError("a sample has no `img_id`; end the pipeline with PackGroundingInputs")
    sample_id = int(sample_id) if isinstance(sample_id, Integral) else str(sample_id)
    with located(f"sample {sample_id!r}"):
        truth = _truth(sample_id, fields)
        if fields.get("pred_instances") is None:
            raise GroundingError("there are no predictions (`pred_instances`)")
    given = bool(fields.get("uses_given_phrases"))
    return Sample(truth, Predictions.from_instances(sample_id, fields["pred_instances"], given))


def _truth(sample_id: int | str, fields: Mapping[str, Any]) -> Truth:
    if "record" in fields:
        return Truth.from_record(fields["record"])
    if fields.get("text") is None:
        raise GroundingError("there is no `text`; end the pipeline with PackGroundingInputs")
    instances = fields.get("gt_instances") or {}
    if instances.get("bboxes") is None:
        raise GroundingError("there is no ground truth; put LoadAnnotations into the pipeline, after the geometry")
    boxes = to_array(instances["bboxes"]).reshape(-1, 4)
    given = np.zeros(len(boxes)) if instances.get("labels") is None else to_array(instances["labels"])
    changes, rows = read_form(fields, given.astype(int).tolist())  # mmdet's models leave its data sets' form as it is
    fields, labels = {**fields, **changes}, np.array(rows, np.int64)
    text = fields["text"]
    phrases = given_phrases(fields) or [whole_phrase(text)]
    if not np.isfinite(boxes).all():
        raise GroundingError("a ground-truth box is NaN or infinite")
    if ((labels < 0) | (labels >= len(phrases))).any():
        raise GroundingError(f"a ground-truth label is not one of the {len(phrases)} phrases in `tokens_positive`")
    ignored = fields.get("ignored_instances") or {}
    crowds = to_array(ignored.get("labels", ())).astype(int).tolist(), to_array(ignored.get("bboxes", ())).tolist()
    return Truth(sample_id, text, phrases, boxes, labels, fields.get("phrase_types"), (), *crowds)


def _with_spans(sample: Sample) -> Predictions:
    """The file has no labels, so a label becomes the spans of its given phrase."""
    predictions, phrases = sample.predictions, sample.truth.phrases
    if predictions.spans is not None or predictions.labels is None:
        return predictions
    spans = [phrases[label] if phrases else [] for label in predictions.labels.tolist()]
    return replace(predictions, spans=spans, uses_given_phrases=True)


def _write(path: Path, by_name: Mapping[str, list[ScoredSample]]) -> None:
    for name, rows in by_name.items():
        part = re.sub(r"[^\w+-]", "_", name or "unnamed")
        target = path if len(by_name) == 1 else path.with_name(f"{path.stem}.{part}{path.suffix}")
        write_predictions(target, (to_line(*row.to_write) for row in rows if row.to_write))
