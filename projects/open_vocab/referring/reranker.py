"""The re-ranker: a frozen SigLIP (Zhai et al., 2023) compares the whole expression with the best crops."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models import ImageFeatures, TextFeatures, hub
from mmground.models.cpu_layers import use_cpu_layers
from mmground.models.pretrained import HFEncoder
from open_vocab.indexing import indices
from open_vocab.referring.head import Choice
from open_vocab.text_encoder import piece_table

_CROPS, _LEAST_PROBABILITY, _MOST_PLACE_SPREAD = 3, 0.02, 0.5


def _close_rivals(choice: Choice, count: int, least_probability: float, most_spread: float) -> tuple[Tensor, Tensor]:
    """Each text's `count` best candidates, and which of them are worth a crop; both are (B, count)."""
    likely, best = choice.logits[:, -1].softmax(-1).topk(count)
    is_rival = (likely >= least_probability) & (likely[:, 1:2] >= least_probability)
    return best, is_rival & (choice.place_spread[:, None] < most_spread)


@MODELS.register_module()
class SecondLook(HFEncoder):
    """Re-ranks the best candidates of an expression by SigLIP's similarity between the text and their crops.

    It runs only where several candidates are likely, and their positions do not decide among them.

    Args:
        name, revision: A SigLIP on the Hugging Face hub and its commit, or a folder.
        source: The tokenizer whose ids it is given.
        mean, std: With which the pixels were normalised.
        size: Of a crop. The time grows with its square.
        num_crops, least_probability: A rival is one of so many best candidates, and at least so likely.
        most_place_spread: Past this `Choice.place_spread`, a side, an order or a size decides, which no crop shows.
        weight: Of SigLIP's logits, beside those of the rounds.
    """

    pieces: Tensor
    pixel_scale: Tensor
    pixel_shift: Tensor

    def __init__(
        self,
        name: str,
        source: Tokenizer,
        mean: Sequence[float],
        std: Sequence[float],
        revision: str | None = None,
        size: int = 160,
        num_crops: int = _CROPS,
        least_probability: float = _LEAST_PROBABILITY,
        most_place_spread: float = _MOST_PLACE_SPREAD,
        weight: float = 0.5,
    ) -> None:
        super().__init__(name, None, True, True, False, revision)
        if self.model.config.model_type != "siglip":
            raise GroundingError(f"{name}: SecondLook reads SigLIP, not {self.model.config.model_type}")
        self.size, self.num_crops, self.least_probability, self.weight = size, num_crops, least_probability, weight
        self.most_place_spread = most_place_spread
        siglip = Tokenizer.from_file(str(hub.folder(name, self.revision, hub.TOKENIZER) / "tokenizer.json"))
        self.end_id = siglip.encode("").ids[-1]
        self.register_buffer("pieces", piece_table(source, siglip, 4), persistent=False)
        self.register_buffer("pixel_scale", torch.tensor(std)[:, None, None] / 127.5, persistent=False)
        self.register_buffer("pixel_shift", torch.tensor(mean)[:, None, None] / 127.5 - 1, persistent=False)

    def encode_texts(self, ids: Tensor, is_word: Tensor) -> Tensor:
        """(B, C) unit vectors. SigLIP was trained on texts that are padded to its full length."""
        pieces = self.pieces[ids].flatten(1)
        is_piece = ((self.pieces[ids] >= 0) & is_word[..., None]).flatten(1)
        places = torch.arange(1, self.model.config.text_config.max_position_embeddings, device=ids.device)
        is_source = is_piece[:, None] & (is_piece.long().cumsum(1)[:, None] == places[:, None])
        ids = torch.where(is_source.any(2), (is_source * pieces[:, None]).sum(2), self.end_id)
        return F.normalize(self.model.text_model(input_ids=F.pad(ids, (0, 1), value=self.end_id))[1].float(), dim=-1)

    def encode_crops(self, pixels: Tensor, boxes: Tensor) -> Tensor:
        """(R, C) unit vectors of one box in each of (R, 3, H, W) images, stretched to a square."""
        steps = (torch.arange(2 * self.size, device=boxes.device) + 0.5) / (2 * self.size)
        x, y = (2 * (boxes[:, :2, None] + steps * (boxes[:, 2:] - boxes[:, :2])[..., None]) - 1).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1)
        crops = F.avg_pool2d(F.grid_sample(pixels.float(), grid, padding_mode="border", align_corners=False), 2)
        output = self.model.vision_model(crops * self.pixel_scale + self.pixel_shift, interpolate_pos_encoding=True)
        return F.normalize(output[1].float(), dim=-1)

    def forward(self, images: ImageFeatures, texts: TextFeatures, boxes: Tensor, choice: Choice) -> Tensor:
        """The (B, K) logits of the (B, K, 4) boxes, corrected."""
        assert images.pixels is not None and texts.ids is not None
        logits = choice.logits[:, -1]
        best, is_rival = _close_rivals(choice, self.num_crops, self.least_probability, self.most_place_spread)
        if not torch.jit.is_tracing() and not is_rival.any():
            return logits
        is_first = indices(best, 0) + indices(best, 1) == 0  # a graph takes no empty batch
        is_seen = is_rival | (is_first & ~is_rival.any())
        (rows, ranks), seen_rows = is_seen.nonzero().unbind(1), is_seen.any(1).nonzero()[:, 0]
        # Texts about one image often share a rival. On this grid they then share its crop too.
        corners = (boxes[rows, best[rows, ranks]] * 63).round().long()
        image_rows = rows if images.index is None else images.index[rows]
        keys = (torch.cat([corners, image_rows[:, None]], 1) * 64 ** torch.arange(5, device=rows.device)).sum(1)
        keys, places = keys.unique(return_inverse=True)
        margin = corners.new_tensor([-0.5, -0.5, 0.5, 0.5], dtype=torch.float32)
        corners = torch.stack([keys // 64**n % 64 for n in range(4)], 1) + margin
        crops = self.encode_crops(images.pixels[keys // 64**4], corners / 63)[places]
        vectors = self.encode_texts(texts.ids[seen_rows], texts.is_word[seen_rows])
        fits = (crops * vectors[(is_seen.any(1).long().cumsum(0) - 1)[rows]]).sum(1) * self.model.logit_scale.exp()
        fits = torch.zeros_like(is_rival, dtype=fits.dtype).index_put((rows, ranks), fits)
        worst = fits.masked_fill(~is_rival, 1e4).amin(1, keepdim=True)
        return logits + torch.zeros_like(logits).scatter(1, best, self.weight * (fits - worst) * is_rival)


class LazySecondLook:
    """A `SecondLook` that is downloaded and built when it is first needed. A model's copies share it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.loaded: Any = None

    def __deepcopy__(self, memo: Any) -> "LazySecondLook":
        return self

    def load(self) -> Any:
        if self.loaded is None:
            self.loaded = MODELS.build(self.settings).eval()
            use_cpu_layers(self.loaded)
        return self.loaded

    def is_needed(self, choice: Choice) -> Tensor:
        """(B,): the texts that it would re-rank."""
        least = self.settings.get("least_probability", _LEAST_PROBABILITY)
        return _close_rivals(choice, 2, least, self.settings.get("most_place_spread", _MOST_PLACE_SPREAD))[1][:, 0]
