"""The stated limits, and the refusal of a number outside its range."""

import math
from collections.abc import Iterable

from farspan.errors import require

MAX_LENGTH = 2**24  # tokens in a row
MAX_VOCABULARY = 2**21
MAX_LAYERS = 1024
MAX_SINK_TOKENS = 256


def within(section: str, settings: object, names: Iterable[str], low: float, high: float = math.inf) -> None:
    """Each of these fields of `settings` must be null, or from `low` to `high`."""
    allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    for name in names:
        value = getattr(settings, name)
        fits = value is None or (math.isfinite(value) and low <= value <= high)
        require(fits, f"{section}.{name}={value} is impossible; use a value {allowed}")
