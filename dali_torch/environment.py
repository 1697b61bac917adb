"""Numbers and switches that users set through the environment."""

from __future__ import annotations

import math
import os

_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _read(variable: str, default: float) -> tuple[str, float]:
    """The text, and its value: NaN if it is not a number."""
    text = os.environ.get(variable, "").strip()
    try:
        return text, float(text or default)
    except ValueError:
        return text, math.nan


def positive_number(variable: str, default: float) -> float:
    text, value = _read(variable, default)
    if not 0 < value < math.inf:
        raise ValueError(f"{variable} must be a positive number, not {text!r}.")
    return value


def number_at_least(variable: str, default: float, least: float) -> float:
    text, value = _read(variable, default)
    if not least <= value < math.inf:
        raise ValueError(f"{variable} is {text!r}. Set it to a number of at least {least}, or unset it.")
    return value


def switch(variable: str) -> bool | None:
    """None if it is not set."""
    text = os.environ.get(variable, "").strip()
    if text and text.lower() not in _SWITCH:
        raise ValueError(f"{variable} is {text!r}. Set it to 1/0, true/false, yes/no or on/off, or unset it.")
    return _SWITCH.get(text.lower())
