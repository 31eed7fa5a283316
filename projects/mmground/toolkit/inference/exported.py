"""The inferencer of an export. It imports neither torch nor the OpenMMLab packages."""

import hashlib
from itertools import groupby
from pathlib import Path
from typing import Any

from mmground.decoding import decode, split_prompts
from mmground.errors import NO_CANDIDATES, GroundingError
from mmground.formats.records import PathLike
from mmground.toolkit.deploy.onnx_model import ExportedNetwork, prepare
from mmground.toolkit.inference.base import Inferencer
from mmground.toolkit.inference.language import LanguageCheck
from mmground.toolkit.inference.requests import Request
from mmground.toolkit.model_zoo.folders import ONNX_WEIGHTS


class Fields(dict[str, Any]):
    """Stands for a `DetDataSample` and for its `pred_instances`, with arrays for tensors."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def set_field(self, value: Any, name: str, field_type: str = "") -> None:
        self[name] = value


class ExportedInferencer(Inferencer):
    """Runs the folder of `mmground export` on ONNX Runtime, without PyTorch or the OpenMMLab packages.

    It is called as `GroundingInferencer` is, and gives the same results. It cannot take `examples` or
    `return_datasamples`, and `masks` need PyTorch.

    Args:
        trust: Let the export read files outside its folder.
        brief: Start sooner and answer a little slower, for a process that has one photograph.
    """

    def __init__(
        self, folder: PathLike, show_progress: bool = False, *, trust: bool = False, brief: bool = False
    ) -> None:
        self.folder, self.show_progress = Path(folder).expanduser(), show_progress
        if not trust:
            from mmground.toolkit.model_zoo.export_validation import vet_export  # onnx takes half a second to import

            vet_export(self.folder)
        self.network = ExportedNetwork(self.folder, brief)
        self.settings = self.network.settings
        self.score_threshold, self.classes = self.settings["score_threshold"], self.settings.get("classes")
        self.class_thresholds, self.nms_thresholds = self.settings["class_thresholds"], self.settings["nms_thresholds"]
        self.tile, self.chooses_one = self.settings["tile"], self.settings["chooses_one"]
        self.input_side = max((self.settings["resize"] or {}).get("size", [self.input_side]))
        self._check_words = LanguageCheck(self.network.reader, self.classes)
        status = (self.folder / "model.onnx").stat()
        self.identity = ascii((self.settings, status.st_size, status.st_mtime_ns))

    def key(self) -> str:
        """A hash of the export's files."""
        digest = hashlib.sha256(ascii(self.settings).encode())
        for name in ("model.onnx", *[ONNX_WEIGHTS] * self.settings.get("weights_apart", False)):
            with (self.folder / name).open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def forward(self, inputs: list[Request]) -> list[Fields]:
        self._check_words(inputs)
        if any("candidates" in request.metainfo for request in inputs):
            raise GroundingError(NO_CANDIDATES)
        network, samples = self.network, []
        for photo, group in groupby(inputs, lambda request: request.photo):
            own = [Fields(each.metainfo, text=each.text, tokens_positive=each.phrases) for each in group]
            asked = [split_prompts(sample, network.reading, network.count, network.max_tokens) for sample in own]
            image = prepare(photo.rgb, self.settings)
            outputs, offsets = network(image.pixels, [row for rows in asked for row in rows])
            for sample, rows in zip(own, asked, strict=True):
                first = {name: value[: len(rows)] for name, value in outputs.items()}
                answer = decode(first, offsets[: len(rows)], rows, sample, network.reading)
                found = Fields(bboxes=image.restored(answer.boxes), scores=answer.scores, spans=answer.spans)
                found["labels"] = answer.labels
                if answer.phrase_scores is not None:
                    found["phrase_scores"] = answer.phrase_scores
                sample.setdefault("img_path", photo.path)
                sample.update(ori_shape=image.shape, uses_given_phrases=answer.uses_given_phrases)
                samples.append(Fields(sample, pred_instances=found))
                outputs, offsets = {name: value[len(rows) :] for name, value in outputs.items()}, offsets[len(rows) :]
        return samples
