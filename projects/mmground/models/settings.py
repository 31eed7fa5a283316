"""The `train_cfg` and `test_cfg` of a detector or a head, in which each setting takes effect or is refused."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from mmengine.config import ConfigDict
from pydantic import TypeAdapter, ValidationError

from mmground.errors import GroundingError

Settings: TypeAlias = Mapping[str, Any] | None


def checked_settings(part: Any, train_cfg: Settings, test_cfg: Settings) -> tuple[ConfigDict, ConfigDict]:
    """Return both configs, checked against and converted to the types in `part.train_settings` and `.test_settings`.

    A setting of None is left out, so that a config can undo its base's.
    """
    return _checked(part, "train", train_cfg), _checked(part, "test", test_cfg)


def _checked(part: Any, stage: str, given: Settings) -> ConfigDict:
    allowed, name, checked = getattr(part, f"{stage}_settings", {}), type(part).__name__, ConfigDict()
    for key, value in (given or {}).items():
        if value is None:
            continue
        if key not in allowed:
            hint = " Matching and losses are arguments of the head, such as `matcher`." if stage == "train" else ""
            raise GroundingError(
                f"{name} has no setting `{stage}_cfg.{key}`; its {stage}_cfg takes {', '.join(allowed) or 'nothing'}."
                f"{hint} A subclass lists further settings in `{stage}_settings`"
            )
        try:
            checked[key] = TypeAdapter(allowed[key]).validate_python(value)
        except ValidationError as error:
            raise GroundingError(f"{name}: `{stage}_cfg.{key}` is {value!r}: {error.errors()[0]['msg']}") from None
    return checked
