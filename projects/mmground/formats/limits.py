"""The largest input that is read. Each limit sits well above the public data sets."""

from mmground.errors import GroundingError

MAX_CAPTION_CHARACTERS = 20_000
MAX_CLASS_CHARACTERS = 500_000  # of all the names in a list of classes
MAX_PHRASES = 5_000
MAX_BOXES = 5_000
MAX_PREDICTIONS = 10_000
MAX_SPANS = 50_000  # in the phrases of a sample, and in its predictions
DEFAULT_THRESHOLD = 0.3  # where no config gives a `score_threshold`
LEAST_CLASS_SCORE = 1e-3  # a class keeps its best box, and those that reach this
MAX_LINE_BYTES = 16 * 2**20
MAX_NESTING = 32
MAX_COORDINATE = 1e9


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise GroundingError(f"{count:,} {what} is past the limit of {limit:,}")
