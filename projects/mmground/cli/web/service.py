"""The HTTP service of `mmground serve`. It needs the `serve` extra."""

import shutil
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, File, Form, HTTPException, Request, UploadFile
from fastapi.exceptions import RequestValidationError

from mmground import __version__
from mmground.cli.web.schemas import Answer, Health, Refusal
from mmground.errors import GroundingError
from mmground.formats.class_lists import parse_classes
from mmground.images import read_rgb
from mmground.pictures.videos import VIDEO_SUFFIXES, frame_count
from mmground.runtime.queries import make_queries
from mmground.runtime.thresholds import check_threshold
from mmground.steps.options import Steps
from mmground.steps.tiles import parse_tile

MAX_TEXTS, MAX_FRAMES = 64, 1_000
_FIELDS = {"image": False, "texts": True, "classes": True, "threshold": False}  # and whether each may be repeated
_FIELDS |= dict.fromkeys(("tile", "masks", "track", "every"), False)
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"model": Refusal, "description": "The image, a text, the classes or an option cannot be used"},
    413: {"model": Refusal, "description": "The upload is too large"},
}


class _BodyLimit:
    """Refuses a request as soon as its body is past the limit, whatever length it has stated."""

    def __init__(self, app: Callable[..., Awaitable[None]], limit: int) -> None:
        self.app, self.limit = app, limit

    async def __call__(self, scope: Any, receive: Callable[[], Awaitable[Any]], send: Any) -> None:
        size = 0

        async def limited() -> Any:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self.limit:
                raise HTTPException(413, f"the upload is past the limit of {self.limit:,} bytes")
            return message

        await self.app(scope, limited, send)


async def _refuse_unread_parts(request: Request) -> None:
    """FastAPI would pass over these, and the answer would be to another question than the one that was meant."""
    form, fields = await request.form(), f"a multipart form with the fields {', '.join(_FIELDS)}"
    faults = [("query", name, f"query parameters are not read; send {fields}") for name in request.query_params]
    for name in form:
        if name not in _FIELDS:
            faults.append(("body", name, f"there is no such field; send {fields}"))
        elif len(form.getlist(name)) > 1 and not _FIELDS[name]:
            faults.append(("body", name, f"a request takes one {name}, and this has {len(form.getlist(name))}"))
        elif any(isinstance(value, str) == (name == "image") for value in form.getlist(name)):
            faults.append(("body", name, f"{name} must be {'an uploaded file' if name == 'image' else 'plain text'}"))
    if not form:
        faults.append(("body", "image", f"the body is empty or no form; send {fields}"))
    if faults:
        raise RequestValidationError([{"type": "value_error", "loc": loc, "msg": cause} for *loc, cause in faults])


@contextmanager
def _source(upload: UploadFile, every: int) -> Iterator[Any]:
    """A photograph's pixels; or a temporary file, for an upload whose name or type is a video's."""
    if not ((upload.filename or "").lower().endswith(VIDEO_SUFFIXES) or str(upload.content_type).startswith("video/")):
        yield read_rgb(upload.file.read(), "the upload")
        return
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "upload.mp4")).open("wb") as file:  # FFmpeg goes by the content
            shutil.copyfileobj(upload.file, file)
        try:
            if (count := -(-frame_count(path) // every)) > MAX_FRAMES:
                raise GroundingError(f"{count:,} frames are past the limit of {MAX_FRAMES:,}; raise `every`")
            yield path
        except GroundingError as error:
            raise GroundingError(str(error).replace(str(path), "the upload")) from None


def build_service(inferencer: Any, name: str, max_bytes: int, defaults: Steps | None = None) -> FastAPI:
    """A request holds its image: no field of one is ever taken for an address or a path.

    `defaults` are the steps of a request that does not name them.
    """
    app = FastAPI(title="mmground", version=__version__, description="Find the things that texts or classes name.")
    app.add_middleware(_BodyLimit, limit=max_bytes)
    one_at_a_time = threading.Lock()

    @app.get("/health", response_model_exclude_defaults=True)
    async def health() -> Health:
        """That the model is loaded, with its default threshold and classes."""
        classes, own = list(inferencer.classes or ()), inferencer.class_thresholds
        return Health(
            status="ok", model=name, threshold=inferencer.score_threshold, class_thresholds=own, classes=classes
        )

    @app.post(
        "/predict", dependencies=[Depends(_refuse_unread_parts)], responses=_REFUSALS, response_model_exclude_unset=True
    )
    def predict(
        image: Annotated[UploadFile, File(description="The photograph, or a video")],
        texts: Annotated[list[str], Form(description="A sentence; repeat the field for several")] = [],  # noqa: B006
        classes: Annotated[list[str], Form(description="NAME or NAME=PROMPT; repeat the field for several")] = [],  # noqa: B006
        threshold: Annotated[
            float | None, Form(description="The least score; by default the model's own. 0 gives every box")
        ] = None,
        tile: Annotated[str | None, Form(description="Also ask tiles: a side in pixels, auto, or 0 for none")] = None,
        masks: Annotated[bool | None, Form(description="Give each box a mask")] = None,
        track: Annotated[bool | None, Form(description="Give each box of a video a track")] = None,
        every: Annotated[int | None, Form(description="Answer one of so many frames of a video")] = None,
    ) -> Answer:
        """The boxes of each text, or of all classes. Without either, a fine-tuned model's own classes are asked."""
        try:
            check_threshold(threshold)
            if len(texts) > MAX_TEXTS:
                raise GroundingError(f"{len(texts)} texts are past the limit of {MAX_TEXTS} for one request")
            asked = parse_classes(classes) if classes else None if texts else inferencer.classes
            given: dict[str, Any] = {"tile": parse_tile(tile), "masks": masks, "track": track, "every": every}
            steps = replace(defaults or Steps(), **{key: value for key, value in given.items() if value is not None})
            with one_at_a_time, _source(image, steps.every) as source:
                answers = inferencer.answers(make_queries(source, texts or None, classes=asked), steps, threshold)
                results = [inferencer.postprocess(sample, threshold) | {"image": None} for _, sample in answers]
        except GroundingError as error:
            raise HTTPException(400, str(error)) from None
        return Answer(predictions=results)

    return app
