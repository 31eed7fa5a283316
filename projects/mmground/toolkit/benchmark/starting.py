"""New processes, from their start to a first answer."""

import subprocess
import sys

import torch

from mmground.errors import GroundingError
from mmground.models import hub
from mmground.toolkit.benchmark.cases import Subject
from mmground.toolkit.benchmark.workload import Job, photograph

_OWL = "google/owlvit-base-patch32"
_SCRIPT = """
import sys, torch
from PIL import Image
from transformers import OwlViTForObjectDetection, OwlViTProcessor
folder, image = sys.argv[3], Image.open(sys.argv[1]).convert("RGB")
processor, model = OwlViTProcessor.from_pretrained(folder), OwlViTForObjectDetection.from_pretrained(folder)
with torch.no_grad():
    outputs = model(**processor(text=[[sys.argv[2]]], images=image, return_tensors="pt"))
print(processor.image_processor.post_process_object_detection(outputs, 0.1, [image.size[::-1]]))
"""


class FirstAnswer(Subject):
    """`mmground infer` with the user's own caches, and a script that reads OWL-ViT from its folder, with no request."""

    device = torch.device("cpu")

    def __init__(self, job: Job, with_peer: bool) -> None:
        question = [str(photograph(job.folder, 0)), "a cup"]
        given = {"--model": job.model, "--weights": job.weights, "--device": job.device, "--size": job.size}
        options = [f"{flag}={value}" for flag, value in given.items() if value] + ["--trust"] * job.trust
        if job.cfg_options:
            options += ["--cfg-options", *(f"{key}={value!r}" for key, value in job.cfg_options.items())]
        self.commands = {"infer": ["-m", "mmground", "infer", *question, "--json", *options]}
        if with_peer:
            folder = hub.folder(_OWL, None, hub.WEIGHTS, hub.PROCESSOR, hub.TOKENIZER)
            self.commands["script"] = ["-c", _SCRIPT, *question, str(folder)]

    def round(self) -> dict[str, float]:
        return {name: self._time(words) for name, words in self.commands.items()}

    def _time(self, words: list[str]) -> float:
        try:
            return self.seconds(lambda: subprocess.run([sys.executable, *words], capture_output=True, check=True))
        except subprocess.CalledProcessError as error:
            raise GroundingError(error.stderr.decode(errors="replace").strip().rpartition("\n")[2]) from None
