"""The default batch of joint samples: what has a row for each object is a `Ragged`, and the rest is stacked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors

from dali_torch.batch.collation import Unwritten, write_into
from dali_torch.batch.columns import Items, Ragged, concatenate, describe, require_equal
from dali_torch.batch.joint import Kind
from dali_torch.batch.memory import Allocate
from dali_torch.batch.per_sample import stack
from dali_torch.images.joint.as_it_is import inner_template
from dali_torch.images.joint.plan import JointPlan


def _ragged(rows: Sequence[Any]) -> Ragged:
    if isinstance(rows[0], Ragged):  # The steps of a sequence, which differ in length too.
        return Ragged(concatenate(*rows), torch.tensor([0, *accumulate(len(row.lengths) for row in rows)]))
    model = next((row for row in rows if row.shape[0]), rows[0])
    require_equal([f"rows of {describe(row.shape[1:], (row if row.shape[0] else model).dtype)}" for row in rows])
    offsets = [0, *accumulate(row.shape[0] for row in rows)]
    values = torch.empty((offsets[-1], *model.shape[1:]), dtype=model.dtype)
    for row, (start, stop) in zip(rows, pairwise(offsets), strict=True):
        write_into(values[start:stop], row)
    return Ragged(values, torch.tensor(offsets))


class Collator:
    """`columns` has the type of the column that each leaf came from."""

    def __init__(self, plan: JointPlan, columns: Sequence[type], allocate: Allocate, channels_last: bool) -> None:
        self._plan, self._columns, self._allocate, self._channels_last = plan, columns, allocate, channels_last

    def column(self, place: int, rows: Sequence[Any]) -> Any:
        part, column = self._plan.layout.parts[place], self._columns[place]
        if part.kind is Kind.VALUE and column is Items:
            return Items(rows)
        per_object = part.follows is not None or place in (self._plan.state.dropped or ())
        ragged = per_object or None in part.shape or (column is Ragged)
        if ragged and (isinstance(rows[0], Ragged) or len(getattr(rows[0], "shape", ()))):
            return _ragged(rows)
        last = self._channels_last and part.kind is Kind.PICTURE
        if not isinstance(first := rows[0], Unwritten):
            return stack(rows, self._allocate, last)
        require_equal([describe(row.shape, row.dtype) for row in rows])
        out = self._allocate(len(rows), first.shape, first.dtype, last)
        for row, place_in_batch in zip(rows, out, strict=True):
            row.write(place_in_batch)
        return out

    def nest(self, template: Any, rows: Sequence[Any]) -> Any:
        """For samples that the user's code has made. What is where the layout has it keeps its form."""
        first = rows[0]
        if isinstance(first, Tensor) and isinstance(first, tv_tensors.BoundingBoxes | tv_tensors.KeyPoints):
            return _ragged(rows)
        is_nest = isinstance(first, Mapping | tuple | list) and not isinstance(first, Ragged)
        if isinstance(template, int) and (not is_nest or self._columns[template] is Items):
            return self.column(template, rows)
        if not is_nest:
            return stack(rows, self._allocate, self._channels_last)
        require_equal([sorted(map(str, row)) if isinstance(row, Mapping) else f"{len(row)} values" for row in rows])
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        parts = [self.nest(inner_template(template, key), [row[key] for row in rows]) for key in keys]
        if isinstance(first, Mapping):
            return dict(zip(keys, parts, strict=True))
        return getattr(first, "_make", type(first))(parts)
