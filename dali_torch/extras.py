"""Libraries that only some users need."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str, user: str) -> Any:
    """Import a module that the extra of this name installs. `user` is what needs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{user} needs {module}. Install it with: pip install 'dali_torch[{extra}]'") from error
