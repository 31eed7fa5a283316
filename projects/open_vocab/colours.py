"""A check of the colour that a phrase names, which the frozen detector's own logit shows only faintly."""

from pathlib import Path

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from safetensors.torch import load_file
from torch import Tensor, nn

from mmground.errors import GroundingError
from mmground.models import ImageFeatures, TextFeatures
from open_vocab.phrase_finder import PhraseFinder, span_masks
from open_vocab.referring.parser import Parsed

TABLES = {"owlvit-b32-1": Path(__file__).with_name("colours_1.safetensors")}
FINGERPRINT = "_detector"  # a table's other keys are its colours
_SLOPE, _HALF = 2.0, -3.7  # at the log-probability `_HALF` of its colour, a box keeps half of its score


def fingerprint(parser: PhraseFinder) -> Tensor:
    """A few weights of the frozen detector, which tell it from any other."""
    return parser.phrase_encoder.embed(parser.spare_words[0, 0]).detach()


def box_means(values: Tensor, cell_boxes: Tensor, boxes: Tensor) -> Tensor:
    """(B, Q, C): for each xyxy box, the mean of the (B, S, C) `values` of the cells that propose nearly that box."""
    overlaps = bbox_overlaps(boxes, cell_boxes)
    weights = (overlaps > 0.6) * overlaps**4
    return weights @ values / weights.sum(-1, keepdim=True).clamp(min=1e-6)


class ColourCheck(nn.Module):
    """Scores down a box that lacks its phrase's colour.

    A table has a linear probe of the frozen detector's keys for each colour. tools/make_colour_table.py fits them to
    what SigLIP sees in the box.

    Attributes:
        fits: The parser has the detector that the table was made for.
    """

    probes: Tensor  # (C, D)
    ids: Tensor  # (C,) each colour's token

    def __init__(self, table: str, parser: PhraseFinder) -> None:
        super().__init__()
        if table not in TABLES:
            raise GroundingError(f"`colour_table` is None or one of {', '.join(TABLES)}, not {table!r}")
        probes, encode = load_file(TABLES[table]), parser.tokenizer.backend.encode
        self.fits = torch.equal(probes.pop(FINGERPRINT), fingerprint(parser))
        self.register_buffer("probes", torch.stack(list(probes.values())).float(), persistent=False)
        self.register_buffer("ids", torch.tensor([encode(word).ids[1] for word in probes]), persistent=False)

    def forward(self, images: ImageFeatures, texts: TextFeatures, ends: Tensor, boxes: Tensor) -> Tensor:
        """The (B, Q) factors for the scores of (B, Q, 4) xyxy boxes, whose phrases end at the (B, Q) tokens `ends`.

        One of a phrase's colours is enough. Its last word is none ("an orange"), nor is any word about a person.
        """
        assert texts.ids is not None
        parsed = Parsed(texts.features, *texts.extras)
        before_head = span_masks(ends - 1, parsed.lengths.gather(1, ends) - 1, texts.ids)
        is_said = before_head.float() @ (texts.ids[..., None] == self.ids).float() > 0  # (B, Q, C)
        is_checked = is_said.any(-1) & (parsed.person.gather(1, ends) < 0.5)
        if not torch.jit.is_tracing() and not is_checked.any():
            return torch.ones_like(boxes[..., 0])
        with torch.autocast(boxes.device.type, enabled=False):
            keys, cells = (level.float().flatten(2).transpose(1, 2) for level in images.maps[1:3])
            logits, cells = map(images.per_text, (keys @ self.probes.T, bbox_cxcywh_to_xyxy(cells)))
            logits = box_means(logits, cells, boxes.float())
        fit = logits.log_softmax(-1).masked_fill(~is_said, -30).amax(-1)
        return torch.where(is_checked, (_SLOPE * (fit - _HALF)).sigmoid(), 1)
