"""What `--fast` costs a trained ResNet: the box AP of facebook/detr-resnet-50 behind our image stage."""

import argparse
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

from mmground.compat import allocator
from mmground.errors import report_errors_briefly
from mmground.formats import read_records
from mmground.formats.predictions import write_predictions
from mmground.runtime.fast import build_stages
from mmground.scoring.evaluation import evaluate
from mmground.scoring.intervals import paired_comparison
from mmground.spans import phrase_text
from mmground.toolkit.inference.preprocessing import ImagePreprocessor
from mmground.toolkit.model_zoo.loading import build_model, load_config
from mmground.utils.images import read_rgb

# isort: split
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy

NAME = "facebook/detr-resnet-50"


class GivenMap(torch.nn.Module):
    """A backbone whose "pixels" are the map itself."""

    def forward(self, level: torch.Tensor, is_image: torch.Tensor) -> Any:
        return [(level, is_image.bool())]


def detr_without_its_backbone() -> Any:
    settings = DetrConfig.get_config_dict(NAME)[0]
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), id2label=settings["id2label"])
    detr = DetrForObjectDetection.from_pretrained(NAME, config=config).eval()
    detr.model.backbone, detr.model.input_projection = GivenMap(), torch.nn.Identity()
    return detr


@torch.no_grad()
def line(detr: Any, level: torch.Tensor, record: Any, spans: dict[int, Any]) -> dict[str, Any]:
    output = detr(pixel_values=level)
    scores, labels = output.logits[0].softmax(-1)[:, :-1].max(-1)
    boxes = bbox_cxcywh_to_xyxy(output.pred_boxes[0]) * torch.tensor([record["width"], record["height"]] * 2)
    rows = zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True)
    found = [{"box": box, "score": score, "spans": spans[label]} for box, score, label in rows if label in spans]
    return {"id": record["img_id"], "predictions": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="class data with COCO's class names")
    parser.add_argument("--out-dir", type=Path, required=True, help="gets the predictions")
    args = parser.parse_args()
    report_errors_briefly()
    allocator.keep_large_blocks()
    records, detr = read_records(args.data), detr_without_its_backbone()
    named = {phrase_text(records[0]["text"], own): own for own in records[0]["tokens_positive"]}
    spans = {label: named[name] for label, name in detr.config.id2label.items() if name in named}
    print(f"DETR knows {len(spans)} of the {len(named)} classes")
    cfg = load_config("dq-detr_r50_detr-start_4xb4-24e_flickr30k", {"model.language_model.pretrained": False})
    model: Any = build_model(cfg)
    model.init_weights()
    prepare, scorers = ImagePreprocessor(cfg, model), []
    for name in ("fast", "default"):
        stages, out = build_stages(model, name == "fast"), args.out_dir / f"{name}.jsonl"
        with torch.no_grad():
            maps = (stages.extract_feat(prepare(read_rgb(record["img_path"])).pixels)[0] for record in tqdm(records))
            write_predictions(out, (line(detr, *pair, spans) for pair in zip(maps, records, strict=True)))
        result = evaluate(records, out)
        assert result.box_table is not None
        scorers.append(result.box_table.scores)
    comparison = paired_comparison(scorers[0], scorers[1], result.image_numbers, resamples=200)
    for name in ("bbox/AP", "bbox/AP50"):
        each = comparison[name]
        print(f"{name}: {each.baseline:.1f} by default, {each.score:.1f} with --fast; difference {each.interval}")


if __name__ == "__main__":
    main()
