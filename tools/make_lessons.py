"""Write the training files of dq-detr-open. This fills the feature cache with their photographs on the way."""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmground.compat import allocator
from mmground.errors import report_errors_briefly
from mmground.formats import read_records
from mmground.formats.records import rows_by_key
from mmground.formats.text_files import write_json_lines
from mmground.spans import phrase_text
from mmground.toolkit.model_zoo.loading import build_model, choose_device, load_config
from mmground.utils.catalog import bundled_file
from training_texts.caption_generation import training_texts
from training_texts.pseudo_labels import photographs
from training_texts.wording import as_line


def lines(model: Any, cfg: Any, dataset: Any, captions: dict[str, list], phrases: list[str], count: int) -> Iterator:
    """The training texts of each photograph in `captions`, seen through the pipeline of their `dataset`."""
    for path, (fields, photograph, _) in zip(captions, photographs(model, cfg, dataset, captions), strict=True):
        name = Path(path).stem
        for number, sentence in enumerate(training_texts(photograph, phrases, count, random.Random(name))):
            yield {"id": f"{name}_{number}", **fields, **as_line(sentence)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--config", default="dq-detr-open", help="its `lessons` say what to read (default: %(default)s)"
    )
    parser.add_argument("--coco", type=Path, help="the folder of COCO's val2017 photographs; no label is read")
    args = parser.parse_args()
    report_errors_briefly()
    allocator.keep_large_blocks()
    cfg = load_config(args.config, for_training=True)
    model, settings = build_model(cfg).to(choose_device()), cfg.lessons
    records = list(read_records(settings.flickr.root, settings.flickr.split))
    phrases = [phrase_text(record["text"], spans) for record in records[:5000] for spans in record["tokens_positive"]]
    by_image = rows_by_key(record["img_path"] for record in records)
    flickr = {path: [records[row] for row in rows] for path, rows in list(by_image.items())[: settings.flickr.images]}
    folder = args.coco or Path(settings.everyday.root)
    names = bundled_file("everyday.txt").read_text().split()[: settings.everyday.images]
    everyday: dict[str, list] = {str(folder / name): [] for name in names}
    sources = zip(
        cfg.train_dataloader.dataset.datasets, (flickr, everyday), (settings.flickr, settings.everyday), strict=True
    )
    for dataset, captions, source in sources:
        write_json_lines(dataset.ann_file, lines(model, cfg, dataset, captions, phrases, source.texts))


if __name__ == "__main__":
    main()
