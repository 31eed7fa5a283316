"""transformers' zero-shot detectors behind our three stages, so that they meet the same data and metrics."""

import copy
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForZeroShotObjectDetection

from mmground.decoding import Reading
from mmground.errors import GroundingError
from mmground.models import hub
from mmground.models.detector import GroundingDetector
from mmground.models.features import ImageFeatures, TextFeatures, Tokens
from mmground.models.pretrained import HFEncoder
from mmground.models.tokenization import TextTokenizer, hub_backend
from mmground.models.weights import read_checkpoint
from open_vocab.indexing import indices

_OWLS, _DINOS = ("owlvit", "owlv2"), ("grounding-dino", "mm-grounding-dino")
_PHRASE_ENDS = (101, 102, 1012, 1029)  # BERT's [CLS], [SEP], "." and "?"


class _Whole(HFEncoder):
    auto_class = AutoModelForZeroShotObjectDetection

    def reload_heads(self) -> None:
        """Give each layer of a DINO's decoder the heads of the file. transformers 5 ties them all to the first's.

        A file holds a head under the model's name for it or the decoder's, and a shared head only once.
        """
        folder = hub.folder(str(self.name), self.revision, hub.WEIGHTS)
        files = hub.WEIGHTS.choose([path.name for path in folder.iterdir()])
        states = (read_checkpoint(folder / file)["state_dict"] for file in files if not file.endswith(".json"))
        stored = {key.removeprefix("model.decoder."): value for state in states for key, value in state.items()}
        for name in ("bbox_embed", "class_embed"):
            heads = nn.ModuleList(map(copy.deepcopy, getattr(self.model, name)))
            heads.load_state_dict({key: stored.get(f"{name}.{key}", tied) for key, tied in heads.state_dict().items()})
            setattr(self.model, name, heads)
            setattr(self.model.model.decoder, name, heads)

    def run_dino(self, pixels: Tensor, ids: Tensor) -> Any:
        """A DINO's output for (3, H, W) pixels and (T,) token ids, with the positions counted within each phrase.

        transformers 5.10 gives every full stop the position 0, and rounds the sine code of integer positions.
        """
        is_end = torch.isin(ids, ids.new_tensor(_PHRASE_ENDS)).long()
        phrase, inner = is_end.cumsum(0) - is_end, self.model.model
        positions = (phrase[:, None] == phrase).tril(-1).sum(1)[None]
        with (
            _called_with(inner.text_backbone.embeddings, position_ids=positions),
            _called_with(inner.encoder, text_position_ids=positions.float()),
        ):
            return self.model(pixel_values=pixels[None], input_ids=ids[None])


def _called_with(module: nn.Module, **changes: Tensor) -> Any:
    """A context in which the module gets these keyword arguments in place of its caller's."""
    return module.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | changes), with_kwargs=True)


@MODELS.register_module()
class ZeroShotPeer(GroundingDetector):
    """OWL-ViT, OWLv2, Grounding DINO or MM-Grounding-DINO, for inference and testing. Pair it with `HFImageProcessor`.

    The OWLs cannot find phrases: they are asked each given phrase, or else the whole text, cut to their 16 tokens.
    The DINOs read the whole caption, and a class list as one caption, so their classes do depend on each other.

    Args:
        name, revision: A model on the hub, or a folder.
        class_template: The words around each class's prompt, such as "a photo of a {}".
        max_boxes: For each text that is no class.
        text_threshold: The probability from which a token is in a DINO's phrase; the likeliest always is.
    """

    comes_trained = True
    is_alphanumeric: Tensor

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        class_template: str = "{}",
        max_boxes: int = 100,
        text_threshold: float = 0.25,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"data_preprocessor": dict(type="DetDataPreprocessor"), **kwargs})
        self.peer = _Whole(name, None, True, True, False, revision)
        config = self.peer.model.config
        if config.model_type not in (*_OWLS, *_DINOS):
            raise GroundingError(f"{name}: ZeroShotPeer runs {', '.join(_OWLS + _DINOS)}, not {config.model_type}")
        self.is_owl = config.model_type in _OWLS
        limit = config.text_config.max_position_embeddings if self.is_owl else config.max_text_len
        self._tokenizer = TextTokenizer(*hub_backend(name, self.peer.revision)[:2], limit, truncate=self.is_owl)
        self.class_template, self.boxes_per_text, self.text_threshold = class_template, max_boxes, text_threshold
        if not self.is_owl:
            self.peer.reload_heads()
            backend = self.tokenizer.backend
            pieces = backend.decode_batch([[number] for number in range(backend.get_vocab_size())], False)
            marks = torch.tensor([any(map(str.isalnum, piece)) for piece in pieces])
            self.register_buffer("is_alphanumeric", marks, persistent=False)

    @property
    def tokenizer(self) -> TextTokenizer:
        return self._tokenizer

    def probe_size(self, height: int, width: int) -> tuple[int, int]:
        side = self.peer.model.config.vision_config.image_size if self.is_owl else 224  # a DINO needs 900 cells
        return side, side

    @property
    def reading(self) -> Reading:
        shared = replace(super().reading, class_template=self.class_template, max_boxes=self.boxes_per_text)
        return replace(shared, finds_phrases=False) if self.is_owl else replace(shared, class_score="max", ending=".")

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.is_owl:
            return (batch_inputs,)  # transformers runs a DINO only whole
        cells = self.peer.model.image_embedder(batch_inputs)[0]
        boxes = self.peer.model.box_predictor(cells.flatten(1, 2), cells).reshape(*cells.shape[:3], 4)
        return cells.permute(0, 3, 1, 2), boxes.permute(0, 3, 1, 2)

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        ids, is_token = (part.to(self.peer.model.device) for part in (tokens.ids, tokens.is_token))
        if not self.is_owl:
            return is_token[..., None].float()
        clip = getattr(self.peer.model, self.peer.model.config.model_type)
        vectors = clip.text_projection(clip.text_model(input_ids=ids, attention_mask=is_token.long())[1])
        return F.normalize(vectors, dim=-1)[:, None].expand(-1, ids.shape[1], -1)

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) boxes as fractions cx, cy, w, h; and an OWL's (B, Q, 1) scores, or a DINO's (B, Q, T)."""
        rows = images.per_text(indices(images.maps[0][:, 0, 0, 0], 0))
        if self.is_owl:
            cells, boxes = (level.flatten(2).transpose(1, 2) for level in images.maps)
            vectors = texts.features[None, :, 0].expand(cells.shape[0], -1, -1)
            logits = self.peer.model.class_predictor(cells, vectors)[0]
            return boxes[rows], logits[rows, :, indices(rows, 0), None].sigmoid()
        assert texts.ids is not None
        found, scores = [], []
        for row, ids, is_token in zip(rows, texts.ids, texts.is_token, strict=True):  # padding would change its output
            output = self.peer.run_dino(images.maps[0][row], ids[is_token])
            found.append(output.pred_boxes[0])
            scores.append(output.logits[0, :, : len(ids)].sigmoid())
        return torch.stack(found), torch.stack(scores)

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        boxes, probabilities = outputs
        named = {"boxes": bbox_cxcywh_to_xyxy(boxes), "scores": probabilities.amax(-1)}
        if self.is_owl:
            return named
        is_word = (texts.is_word & self.is_alphanumeric.to(boxes.device)[texts.ids])[:, None]
        least = (probabilities * is_word).amax(-1, keepdim=True).clamp(max=self.text_threshold)
        return named | {"in_phrase": (probabilities >= least) & is_word, "token_probabilities": probabilities}

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        raise GroundingError("a ZeroShotPeer is for inference and testing; to train, start from dq-detr-open")
