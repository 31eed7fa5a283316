"""The inferencer of an export. It imports neither torch nor the OpenMMLab packages."""

import hashlib
from functools import partial
from itertools import groupby
from pathlib import Path

from mmground.errors import NO_CANDIDATES, GroundingError
from mmground.formats.records import PathLike
from mmground.toolkit.deploy.onnx_model import ExportedNetwork
from mmground.toolkit.inference.base import Inferencer
from mmground.toolkit.inference.language import LanguageCheck
from mmground.toolkit.inference.requests import Request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.model_zoo.folders import ONNX_WEIGHTS


class ExportedInferencer(Inferencer):
    """Runs the folder of `mmground export` on ONNX Runtime, without PyTorch or the OpenMMLab packages.

    It is called as `GroundingInferencer` is, and gives the same results. It cannot take `examples` or
    `return_datasamples`, and `masks` need PyTorch.

    Args:
        trust: Let the export read files outside its folder.
        brief: Start sooner and run a little slower, for a process that has one photograph.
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
        for name in ("model.onnx", ONNX_WEIGHTS) if self.settings.get("weights_apart") else ("model.onnx",):
            with (self.folder / name).open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def forward(self, inputs: list[Request]) -> list[Result]:
        """Run a batch of requests through the ONNX graph, an image at a time."""
        self._check_words(inputs)
        if any("candidates" in request.metainfo for request in inputs):
            raise GroundingError(NO_CANDIDATES)
        results: list[Result] = []
        for photo, group in groupby(inputs, lambda request: request.photo):
            requests = list(group)
            found = self.network.predict(photo.rgb, [request.sample_fields() for request in requests])
            results += map(partial(Result, metainfo={"ori_shape": photo.rgb.shape[:2]}), requests, found)
        return results
