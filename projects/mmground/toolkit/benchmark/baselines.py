"""Other people's detectors, whose timing is interleaved with ours."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForZeroShotObjectDetection, AutoProcessor

from mmground.errors import GroundingError
from mmground.models import hub
from mmground.models.pretrained import load_pretrained
from mmground.toolkit.benchmark.cases import Case
from mmground.toolkit.benchmark.workload import Job, caption, class_names, photograph
from mmground.toolkit.model_zoo.loading import choose_device

_DINO_MIN_SIDE = 224  # it chooses its 900 queries among the cells of its maps
_ONNX_CALLS = 8


class ProposerBaseline(Case):
    """The hub's detector that a model stands on, as transformers runs it: from the image file to its boxes."""

    def __init__(self, job: Job, name: str, revision: str | None) -> None:
        self.job, self.name, self.device = job, name, choose_device(job.device)
        self.processor = AutoProcessor.from_pretrained(hub.folder(name, revision, hub.PROCESSOR, hub.TOKENIZER))
        self.model = load_pretrained(AutoModelForZeroShotObjectDetection, name, revision).to(self.device)

    def round(self) -> dict[str, float]:
        job = self.job
        return {"one_text": self._each([caption(0, job.words)]), "classes": self._each(class_names(job.class_count))}

    def _each(self, texts: list[str]) -> float:
        paths = [photograph(self.job.folder, number) for number in range(self.job.images)]
        return self.seconds(lambda: [self._predict(path, texts) for path in paths]) / len(paths)

    @torch.no_grad()
    def _predict(self, path: Path, texts: list[str]) -> Any:
        image = Image.open(path).convert("RGB")
        inputs = self.processor(text=[texts], images=image, truncation=True, return_tensors="pt").to(self.device)
        outputs = self.model(**inputs)
        return self.processor.image_processor.post_process_object_detection(outputs, 0.1, [image.size[::-1]])

    def facts(self) -> dict[str, Any]:
        return {"name": f"transformers' {self.name}"}


class GroundingDinoBaseline(Case):
    """The forward pass of transformers' Grounding DINO, at its default size with random weights."""

    def __init__(self, job: Job, size: tuple[int, int]) -> None:
        self.device = choose_device(job.device)
        self.size = [max(side, _DINO_MIN_SIDE) for side in size]
        config = AutoConfig.for_model("grounding-dino")
        self.model = AutoModelForZeroShotObjectDetection.from_config(config).to(self.device).eval()
        self.pixels = torch.randn(1, 3, *self.size[::-1], device=self.device)
        start, full_stop, end = 101, 1012, 102  # in BERT's vocabulary
        self.ids = torch.tensor([[start, *range(2000, 2000 + job.words), full_stop, end]], device=self.device)

    @torch.no_grad()
    def round(self) -> dict[str, float]:
        return {"latency": self.seconds(lambda: self.model(pixel_values=self.pixels, input_ids=self.ids))}

    def facts(self) -> dict[str, Any]:
        return {"input_size": self.size}


class OnnxBaseline(Case):
    """The forward call of any ONNX model on the CPU, with random inputs, and with no step before or after it."""

    device = torch.device("cpu")

    def __init__(self, path: Path) -> None:
        from mmground.toolkit.deploy.sessions import RUNTIME_ERRORS, Session, session_options

        options, self.name = session_options(), path.name
        options.enable_mem_pattern = True  # the runtime's default, which suits one size
        try:
            self.session = Session(path, options)
        except RUNTIME_ERRORS as error:
            raise GroundingError(f"{path}: ONNX Runtime cannot read this: {error}") from None
        self.inputs = {}
        for value in self.session.runtime.get_inputs():
            if value.type != "tensor(float)" or not all(isinstance(side, int) for side in value.shape):
                raise GroundingError(f"{path}: the input {value.name!r} is not float32 of a fixed size")
            self.inputs[value.name] = torch.rand(value.shape).numpy()

    def round(self) -> dict[str, float]:
        calls = (self.session.runtime.run(None, self.inputs) for _ in range(_ONNX_CALLS))
        return {"latency": self.seconds(lambda: list(calls)) / _ONNX_CALLS}

    def facts(self) -> dict[str, Any]:
        return {"name": f"the forward call of {self.name}"}
