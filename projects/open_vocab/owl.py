"""The two halves of OWL-ViT or OWLv2 (Minderer et al., 2022 and 2023), as frozen parts of another detector.

Another detector can take their place if it encodes the image without the text, as Grounding DINO does not. Its image
half gives three maps: a feature, a key and a box for each cell. Its text half gives a vector whose product with
a cell's key is that cell's logit.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForZeroShotObjectDetection

from mmground.errors import GroundingError
from mmground.models.pretrained import HFEncoder
from mmground.models.tokenization import hub_backend
from open_vocab.indexing import indices


class _OwlHalf(HFEncoder):
    auto_class = AutoModelForZeroShotObjectDetection

    def __init__(self, name: str, revision: str | None, keep: Sequence[str]) -> None:
        super().__init__(name, None, True, True, False, revision)
        kind = self.model.config.model_type
        if kind not in ("owlvit", "owlv2"):
            raise GroundingError(f"{name}: {type(self).__name__} reads OWL-ViT and OWLv2, not {kind}")
        parts = dict(self.model.named_children()) | dict(getattr(self.model, kind).named_children())
        self.model = torch.nn.ModuleDict({key: parts[key] for key in keep})


@MODELS.register_module()
class OwlProposer(_OwlHalf):
    """A backbone that gives each patch's feature, key and box (cx, cy, w, h as fractions of the image).

    An image smaller than the model's own size lies in the top left corner of its grid, as in its training, and the
    rest of the grid is left out. That costs far less accuracy than stretching the position embeddings does.

    Args:
        name, revision: An OWL-ViT or OWLv2 on the Hugging Face hub and its commit, or a folder.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name, revision, ("vision_model", "layer_norm", "box_head", "class_head"))
        config = self.model.vision_model.config
        self.model.vision_model.encoder.config = config  # transformers 4 reads this, and never sets it
        self.size, self.side = config.image_size, config.image_size // config.patch_size

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        if max(pixels.shape[2:]) > self.size:
            raise GroundingError(f"{self.name} takes at most {self.size} pixels a side, not {tuple(pixels.shape[2:])}")
        vision = self.model.vision_model
        patches = vision.embeddings.patch_embedding(pixels).float().permute(0, 2, 3, 1)
        count, height, width = patches.shape[:3]
        positions = vision.embeddings.position_embedding.weight
        patches = patches + positions[1:].reshape(self.side, self.side, -1)[:height, :width]
        first = (vision.embeddings.class_embedding + positions[0]).expand(count, 1, -1)
        tokens = vision.pre_layernorm(torch.cat([first, patches.flatten(1, 2)], 1))
        tokens = vision.post_layernorm(vision.encoder(inputs_embeds=tokens)[0].float())
        with torch.autocast(pixels.device.type, enabled=False):  # 16 bits would move a box by pixels
            return self.read_cells(self.model.layer_norm(tokens[:, 1:] * tokens[:, :1]).reshape(patches.shape))

    def read_cells(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The three maps, from the (N, H, W, C) features."""
        head = self.model.class_head
        keys = torch.cat([F.normalize(head.dense0(cells), dim=-1), head.logit_shift(cells)], -1)
        keys = keys * (F.elu(head.logit_scale(cells)) + 1)

        ones = torch.ones_like(cells[0, :, :, 0], dtype=torch.float32)
        patch_box = torch.stack([ones.cumsum(1), ones.cumsum(0), ones, ones], -1) / self.side
        boxes = (self.model.box_head(cells) + (patch_box + 1e-4).log() - (1.0001 - patch_box).log()).sigmoid()
        boxes = boxes / patch_box[-1, -1, :2].repeat(2)
        return tuple(level.permute(0, 3, 1, 2) for level in (cells, keys, boxes))


@MODELS.register_module()
class OwlPhraseEncoder(_OwlHalf):
    """Encodes a phrase as the vector whose product with `OwlProposer`'s keys gives its logits.

    Args:
        name, revision: As in `OwlProposer`.
        prompts: Words that go before the phrase. The vectors of all prompts are averaged. Behind all but the first,
            "woman's hat" loses its owner, who would draw the vector away from the hat. A class keeps it.
        class_prompts: Those of a class's name, one in place of each, wherever the whole name fits behind it.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        prompts: Sequence[str] = ("", "the"),
        class_prompts: Sequence[str] = ("", "a photo of a"),
    ) -> None:
        if len(prompts) != len(class_prompts):
            raise GroundingError(f"OwlPhraseEncoder: give one of `class_prompts` for each of {len(prompts)} `prompts`")
        super().__init__(name, revision, ("text_model", "text_projection"))
        self.backend = hub_backend(name, revision)[0]
        pairs = zip(prompts, class_prompts, strict=True)
        self.prompts = [[self.backend.encode(prompt).ids for prompt in pair] for pair in pairs]
        self.possessive_id: int = self.backend.encode("'s").ids[-2]
        config = self.model.text_model.config
        self.positions: int = config.max_position_embeddings
        self.max_tokens = self.positions - max(len(prompt) for prompt, _ in self.prompts)
        self.token_dims: int = config.hidden_size
        self.out_channels: int = self.model.text_projection.out_features + 1

    def embed(self, ids: Tensor) -> Tensor:
        """The token embeddings, without context."""
        return self.model.text_model.embeddings.token_embedding(ids)

    def forward(self, ids: Tensor, in_phrase: Tensor, is_class: Tensor) -> Tensor:
        """(M, C) vectors of the (M, T) tokens that `in_phrase` marks; of a longer phrase, the last `max_tokens`.

        A longer class is read whole, in windows of `max_tokens`, whose vectors count by their numbers of tokens.
        """
        windows = (in_phrase.long().cumsum(1) - 1).clamp(min=0) // self.max_tokens * is_class
        is_start = windows != F.pad(windows, (1, 0), value=-1)[:, :-1]
        rows, starts = is_start.nonzero().unbind(1)
        in_window = in_phrase[rows] & (windows[rows] == windows[rows, starts][:, None])
        vectors = self._encoded(ids[rows], in_window, is_class[rows]) * in_window.sum(1, keepdim=True).clamp(min=1)
        with torch.autocast(ids.device.type, enabled=False):
            total = (indices(ids[:, :1], 0) == rows).float() @ vectors.float()
        return F.pad(F.normalize(total, dim=-1), (0, 1), value=1.0)

    def _encoded(self, ids: Tensor, in_phrase: Tensor, is_class: Tensor) -> Tensor:
        total: Any = 0
        places = in_phrase.long().cumsum(1)
        ends_owner = (ids == self.possessive_id) & in_phrase & (places < in_phrase.sum(1, keepdim=True)) & ~is_class
        is_owned = places > (places * ends_owner).amax(1, keepdim=True)
        for plain, of_class in self.prompts:
            fits = in_phrase.sum(1, keepdim=True) <= self.positions - len(of_class)
            text = torch.where(
                is_class & fits, self._prompted(of_class, ids, in_phrase), self._prompted(plain, ids, in_phrase)
            )
            text = text[:, : text.argmax(1).max() + 1]  # the end token has the highest id
            total = total + F.normalize(self.model.text_projection(self.model.text_model(input_ids=text)[1]), dim=-1)
            in_phrase = in_phrase & is_owned
        return F.normalize(total, dim=-1)

    def _prompted(self, prompt: list[int], ids: Tensor, in_phrase: Tensor) -> Tensor:
        """(M, positions): the prompt, then as many of the phrase's last tokens as fit, the end token and padding."""
        *before, end = prompt
        room = min(self.max_tokens, self.positions - len(prompt))
        in_phrase = in_phrase & (in_phrase.sum(1, keepdim=True) - in_phrase.long().cumsum(1) < room)
        places = torch.arange(self.positions - len(before), device=ids.device)
        is_source = in_phrase[:, None] & (in_phrase.long().cumsum(1)[:, None] == places[:, None] + 1)  # (M, L, T)
        words = (is_source * ids[:, None]).sum(2) + end * (places == in_phrase.sum(1, keepdim=True))
        return torch.cat([ids.new_tensor(before).expand(ids.shape[0], -1), words], 1)
