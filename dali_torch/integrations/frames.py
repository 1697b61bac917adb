"""Looking at who is calling, which loaders and frameworks do not say, and on which equal steps depend."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dis import opmap
from types import FrameType


class UnknownInternals(RuntimeError):
    def __init__(self, library: str, detail: str) -> None:
        super().__init__(library, detail)

    def __str__(self) -> str:
        library, detail = self.args
        return (
            f"This version of {library} works in a way that dali_torch does not know ({detail}), so samples could be"
            f" lost or repeated. Upgrade dali_torch, or install an earlier {library}."
        )


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def callers() -> Iterator[FrameType]:
    """The frames that are not ours, from the innermost on. A forked worker has its parent's too."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not module_of(frame).startswith("dali_torch."):
            yield frame
        frame = frame.f_back


def in_for_loop() -> bool:
    """Whether a `for` statement, and not a call of `next`, is asking for a batch."""
    caller = next(callers(), None)
    return caller is not None and caller.f_code.co_code[caller.f_lasti] == opmap["FOR_ITER"]
