"""Running a model over a data set, into a predictions file."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mmground.apis.inferencer import GroundingInferencer
from mmground.apis.loading import PathLike
from mmground.apis.progress import partial_file
from mmground.apis.results import prediction_line
from mmground.formats import Records
from mmground.models.weights import weights_digest
from mmground.runtime.answering import image_key
from mmground.runtime.preprocessing import image_transforms
from mmground.runtime.queries import Photo, Query


def predict_records(
    inferencer: GroundingInferencer, records: Records, out: PathLike, batch_size: int = 8, restart: bool = False
) -> int:
    """Write a line for each record, in their order, and return how many an earlier run had finished.

    Lines collect in OUT.partial, and `out` is replaced once all are there. A run goes on from that file when the
    model is the same, and so are the id, the text, the phrases and the image's bytes of each finished sample.
    """
    order = np.argsort(records.image_numbers, kind="stable")  # an image's captions together
    queries = _queries(records, order)
    with partial_file(Path(out), model_key(inferencer), restart) as partial:
        for key in partial.resume():
            query = next(queries, None)
            if query is None or key != query_key(query):
                differs = "it holds more samples" if query is None else f"sample {query.metainfo['img_id']!r} differs"
                raise partial.refuse(f"this unfinished file is from other data ({differs})")
        resumed = len(partial)
        with tqdm(total=len(records), initial=resumed, unit=" samples", disable=not inferencer.show_progress) as bar:
            for query, sample in inferencer.stream(queries, batch_size):
                partial.append(query_key(query), prediction_line(sample))
                bar.update()
        partial.publish(Path(out), np.argsort(order))
    return resumed


def _queries(records: Records, order: np.ndarray) -> Iterator[Query]:
    photo = None
    for index in order:
        record = records[int(index)]
        size = (record["width"], record["height"])
        if photo is None or (photo.path, photo.size) != (record["img_path"], size):
            photo = Photo(record["img_path"], size=size)
        yield Query(photo, record["text"], record["tokens_positive"], {"img_id": record["img_id"]})


def query_key(query: Query) -> str:
    inputs = (query.metainfo["img_id"], query.text, query.phrases, image_key(query))
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]


def model_key(inferencer: GroundingInferencer) -> str:
    """A hash of the weights, of the configs of the model and its preprocessing, and of `fast`."""
    settings = (inferencer.cfg.model, image_transforms(inferencer.cfg), inferencer.fast)
    return weights_digest(inferencer.model, ascii(settings))
