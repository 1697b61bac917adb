"""Numbers that users set through the environment."""

from __future__ import annotations

import math
import os


def positive_number(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"{variable} must be a positive number, not {text!r}.")
    return value
