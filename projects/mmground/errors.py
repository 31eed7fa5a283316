"""The one exception that stands for a user's mistake."""


class GroundingError(ValueError):
    """Bad input. The message names the file, the record and the cause; commands exit with 2."""
