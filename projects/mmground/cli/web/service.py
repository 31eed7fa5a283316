"""The HTTP service of `mmground serve`. It needs the `serve` extra."""

import threading
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import FastAPI, File, Form, HTTPException, UploadFile

from mmground import __version__
from mmground.errors import GroundingError
from mmground.formats.class_lists import read_classes
from mmground.images import read_rgb
from mmground.runtime.queries import check_threshold, make_queries

MAX_TEXTS = 64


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


def build_service(inferencer: Any, name: str, max_bytes: int) -> FastAPI:
    """A request holds its image: no field of one is ever taken for an address or a path."""
    app = FastAPI(title="mmground", version=__version__, description="Find the things that texts or classes name.")
    app.add_middleware(_BodyLimit, limit=max_bytes)
    one_at_a_time = threading.Lock()

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """That the model is loaded, with its default threshold and classes."""
        own = {"threshold": inferencer.score_threshold, "classes": list(inferencer.classes or ())}
        return {"status": "ok", "model": name, **own}

    @app.post("/predict")
    def predict(
        image: Annotated[UploadFile, File(description="The photograph")],
        texts: Annotated[list[str], Form(description="A sentence; repeat the field for several")] = [],  # noqa: B006
        classes: Annotated[list[str], Form(description="NAME or NAME=PROMPT; repeat the field for several")] = [],  # noqa: B006
        threshold: Annotated[float | None, Form(description="Leave out the boxes that score lower")] = None,
    ) -> dict[str, Any]:
        """The predictions format, for each text or once for all classes. Boxes are x1, y1, x2, y2 in pixels."""
        try:
            check_threshold(threshold)
            if len(texts) > MAX_TEXTS:
                raise GroundingError(f"{len(texts)} texts are past the limit of {MAX_TEXTS} for one request")
            # As pairs, a class called "names.txt" is a name and never a file.
            asked = read_classes([each.partition("=")[::2] for each in classes]) if classes else None
            with one_at_a_time:
                rgb = read_rgb(image.file.read(), "the upload")
                queries = make_queries(rgb, texts or None, classes=asked or (None if texts else inferencer.classes))
                return {
                    "predictions": [
                        inferencer.postprocess(sample, threshold) for _, sample in inferencer.stream(queries)
                    ]
                }
        except GroundingError as error:
            raise HTTPException(400, str(error)) from None

    return app
