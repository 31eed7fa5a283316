"""What the service returns, for its OpenAPI description."""

from typing import Annotated

from pydantic import BaseModel, Field

Box = Annotated[
    tuple[float, float, float, float],
    Field(description="x1, y1, x2, y2 in the pixels of the photograph as a viewer shows it"),
]


class Mask(BaseModel):
    """COCO's compressed run lengths, as pycocotools reads them."""

    size: tuple[int, int] = Field(description="The image's height and width")
    counts: str


class Prediction(BaseModel):
    box: Box
    score: float = Field(description="From 0 to 1")
    spans: list[tuple[int, int]] = Field([], description="The phrase's characters in the text, as half-open ranges")
    phrase: str = Field("", description="The words that name the box")
    subject: bool = Field(False, description="With a text, from dq-detr-open: the text is about this box")
    label: str = Field("", description="With classes: the name of the box's class")
    phrase_scores: list[float] = Field([], description="With classes, from some models: a score for each class")
    mask: Mask | None = Field(None, description="With masks")
    track_id: int | None = Field(None, description="With track: the same for an object in every frame, from 1")
    frame: int | None = Field(None, description="Of a video: as in the result")
    time: float | None = Field(None, description="Of a video: as in the result")


class TextResult(BaseModel):
    id: int = Field(description="The position of the result in the response, from 0")
    image: str | None = Field(description="Always null, since an upload has no path")
    width: int
    height: int
    frame: int | None = Field(None, description="Of a video: the frame's number, from 0")
    time: float | None = Field(None, description="Of a video: seconds from its first frame")
    tile: int = Field(0, description="The side of the tiles, where some were run")
    text: str = Field(description="The text, or the names of the classes joined into one")
    threshold: float = Field(description="The one that was applied")
    class_thresholds: dict[str, float] = Field({}, description="Of the classes or phrases that had another")
    classes: list[str] = Field([], description="With classes: their names")
    uses_given_phrases: bool = Field(False, description="True where the model was told the phrases, as with classes")
    predictions: list[Prediction] = Field(description="The boxes that reach the threshold, best first")


class Answer(BaseModel):
    predictions: list[TextResult] = Field(description="One for each text or for all classes, and for each frame")


class Health(BaseModel):
    status: str
    model: str
    threshold: float = Field(description="Applied where a request gives none")
    class_thresholds: dict[str, float] = Field({}, description="Of the tuned classes, in place of that one")
    classes: list[str] = Field(description="Used where a request gives neither texts nor classes")


class Refusal(BaseModel):
    detail: str = Field(description="The cause")
