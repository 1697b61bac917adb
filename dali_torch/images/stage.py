"""The one stage that turns what any source has read into a batch: it plans, decodes, transforms and collates."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from dali_torch.batch.columns import Items, Mismatch, concatenate, map_columns, require_equal, samples, take
from dali_torch.batch.deferred import (
    ArrayRows,
    Output,
    Parts,
    Pictures,
    Target,
    Transform,
    Unfinished,
    Values,
    is_plain,
)
from dali_torch.batch.memory import Allocate, Recycled, private
from dali_torch.batch.per_sample import Stack, call
from dali_torch.batch.seeding import Seeder
from dali_torch.errors import BadRow, RowError
from dali_torch.native.jit import I64
from dali_torch.order.draws import Draws

if TYPE_CHECKING:
    from dali_torch.images.routing import AnyPipeline


def leaves(batch: Any) -> list[Any]:
    """A leaf's place in this list is its tag, which sets its draws apart from the other columns'."""
    found: list[Any] = []
    map_columns(found.append, batch)
    return found


def _by_files(columns: list[Any]) -> list[dict[int, Pictures]]:
    """The `Pictures` among some columns by their tags, in groups that share their files."""
    groups: dict[tuple[int, str], dict[int, Pictures]] = defaultdict(dict)
    for tag, column in enumerate(columns):
        if isinstance(column, Pictures):
            groups[id(column.files), column.mode][tag] = column
    return list(groups.values())


def _as_torchvision_would(column: Pictures) -> Items:
    if get_worker_info() and is_plain(column) and not isinstance(column.files, ArrayRows):
        from dali_torch.images.opening import lazy_items

        return lazy_items(column)
    if not is_plain(column):
        from dali_torch.images.routing import items_of

        return items_of(column)
    from dali_torch.images.decode import opened  # Tabular data does without the decoders.

    pictures, transforms = opened(column.files, column.mode), [] if column.transform is None else [column.transform]
    return Items(call(transforms, pictures.image(row), row) for row in range(len(pictures.sizes)))


class _Recipe:
    """The work on the batches of one dataset, planned from `outline`, which is one such batch."""

    def __init__(self, outline: Any, target: Target, resident: bool) -> None:
        columns = leaves(outline)
        self.target, self._resident, self.shape = target, resident, repr(map_columns(lambda _: 0, outline))
        self.pipelines = [] if target.output is Output.ITEMS else list(map(self._plan, _by_files(columns)))
        self.values = {tag: column for tag, column in enumerate(columns) if isinstance(column, Values)}
        self._idle = not any(isinstance(column, (Pictures, Values)) for column in columns)
        self._seeders = {tag: Seeder(column.function) for tag, column in self.values.items() if column.function}

    def _plan(self, group: dict[int, Pictures]) -> AnyPipeline:
        from dali_torch.images.routing import pipeline_for  # It imports torchvision, which takes seconds.

        return pipeline_for(group, self.target, self._resident)

    def _pipeline(self, group: dict[int, Pictures]) -> AnyPipeline:
        """A user's source may give other transforms than its outline had."""
        transforms, mode = [column.transform for column in group.values()], next(iter(group.values())).mode
        for pipeline in self.pipelines:
            same = pipeline.plans.keys() == group.keys() and pipeline.mode == mode
            if same and all(map(operator.is_, pipeline.transforms, transforms)):
                return pipeline
        return self._plan(group)

    def run(self, batch: Any, draws: Draws, allocate: Allocate, pictures: bool = True) -> Any:
        if self._idle:
            return batch
        if isinstance(batch, Values):  # Whole samples.
            return self._collate(batch, 0, draws, allocate)
        columns = leaves(batch)
        made = {
            tag: self._collate(column, tag, draws.child(tag) if column.function else draws, allocate)
            for tag, column in enumerate(columns)
            if isinstance(column, Values)
        }
        for group in _by_files(columns) if pictures else ():
            try:
                if self.target.output is Output.ITEMS:
                    made |= {tag: _as_torchvision_would(column) for tag, column in group.items()}
                else:
                    made |= self._pipeline(group).run(next(iter(group.values())).files, draws, allocate)
            except BadRow as bad:
                bad.tag = min(group)
                raise
        if not made:
            return batch
        finished = (made.get(tag, column) for tag, column in enumerate(columns))
        return map_columns(lambda _: next(finished), batch)

    def _collate(self, column: Values, tag: int, draws: Draws, allocate: Allocate) -> Any:
        rows, stacks = column.rows, self.target.output is Output.BATCH
        if isinstance(rows, np.ndarray) and stacks and not column.function:
            return torch.from_numpy(rows)
        integers = isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype == np.int64
        items = Items(rows.tolist() if integers else rows)
        made = self._called(column.function, items, tag, draws) if column.function else items
        if not stacks:
            return Items(made)
        stacked = Stack(len(items), allocate, self.target.channels_last)
        with closing(made) if column.function else nullcontext():  # type: ignore[type-var]
            for item in made:
                stacked.add(item)
        return stacked.result()

    def _called(self, function: Transform, items: Items, tag: int, draws: Draws) -> Generator[Any, None, None]:
        as_items = self.target.output is Output.ITEMS
        with nullcontext(lambda key: None) if as_items else self._seeders[tag].borrowed() as seed:
            for row, key in enumerate(draws.keys.tolist()):
                seed(key)
                yield call([function], items[row], row)


class Stage:
    """For a source with one outline for each of its datasets. Several threads may use it at once.

    If `resident`, it runs in the training process, and may keep an array of pictures on the device.
    """

    def __init__(self, outlines: Sequence[Any], target: Target, resident: bool = False) -> None:
        self._target, self._until_merged = target, Recycled()
        recipes = [_Recipe(outline, target, resident and len(outlines) == 1) for outline in outlines]
        # Pictures that all go the same way are joined while they are bytes, and are then made once, in their places.
        plans = [(recipe.shape, [pipeline.key for pipeline in recipe.pipelines]) for recipe in recipes]
        self._joins_bytes = target.output is not Output.ITEMS and all(plan == plans[0] for plan in plans)
        self._own_ops, self.obstacle = False, ""
        if not self._joins_bytes and not target.on_host:
            from dali_torch.images.mixing import for_mix

            mixed, self._own_ops, self.obstacle = for_mix([recipe.pipelines for recipe in recipes], target)
            recipes = [_Recipe(outline, mixed, False) for outline in outlines]
        self._recipes = recipes
        self.pipelines = [pipeline for recipe in recipes for pipeline in recipe.pipelines]
        #: Whether the device decodes any picture.
        self.decodes = any(getattr(pipeline, "decodes", False) for pipeline in self.pipelines)
        values = [column for recipe in recipes for column in recipe.values.values()]
        functions = any(column.function for column in values)
        #: Whether it runs code of the user's that we do not know.
        self.users_code = functions or any(own.unknown for each in self.pipelines for own in each.plans.values())
        #: Whether it seeds the global generators, and so must not run in a thread of ours.
        self.seeds_globals = functions or any(pipeline.per_sample for pipeline in self.pipelines)
        #: Whether any samples are sure to stack, so that small batches may be made together.
        self.fixed_size = (
            self._joins_bytes
            and all(pipeline.fixed_size for pipeline in self.pipelines)
            and all(isinstance(column.rows, np.ndarray) and not column.function for column in values)
        )

    def pipelines_by_dataset(self) -> list[list[AnyPipeline]]:
        return [recipe.pipelines for recipe in self._recipes]

    def run(self, batch: Any, draws: Draws, allocate: Allocate) -> Any:
        """The batch, maybe with `Unfinished` columns. Raises `BadRow`, `Mismatch` or `TransformFailed` about a row."""
        if not isinstance(batch, Parts):
            return self._recipes[0].run(batch, draws, allocate)
        made, groups = [], [rows for _, rows, _ in batch.parts]
        memory = self._until_merged if self._target.output is Output.BATCH else private
        for number, rows, part in batch.parts:
            try:
                made.append(self._recipes[number].run(part, draws[rows], memory, pictures=not self._joins_bytes))
            except RowError as error:
                error.row = int(rows[error.row])
                raise
        if not self._joins_bytes and self._target.output is not Output.BATCH:
            made = [Items(samples(part)) for part in made]  # Samples that are wanted one by one may differ.
        try:
            merged = map_columns(_Merge(groups, self._target, allocate, self._own_ops), *made, stop=Unfinished)
        except Mismatch as mismatch:
            mismatch.row = int(groups[mismatch.row][0])
            raise
        return self._recipes[batch.parts[0][0]].run(merged, draws, allocate) if self._joins_bytes else merged


class _Merge:
    """Joins the datasets' parts of a column. `groups` holds the rows of each."""

    def __init__(self, groups: list[I64], target: Target, allocate: Allocate, own_ops: bool) -> None:
        self._groups, self._target, self._allocate, self._own_ops = groups, target, allocate, own_ops
        self._order = np.concatenate(groups).argsort()
        self._files: dict[int, Any] = {}  # Columns that shared their files still do.

    def __call__(self, *parts: Any) -> Any:
        first, order = parts[0], self._order
        if isinstance(first, Pictures):
            if id(first.files) not in self._files:
                self._files[id(first.files)] = self._joined([part.files for part in parts])
            return replace(first, files=self._files[id(first.files)])
        if isinstance(first, Unfinished):
            return self._unfinished(parts)
        pixels = isinstance(first, torch.Tensor) and first.ndim == 4
        if self._target.output is not Output.BATCH and any(isinstance(part, Items) for part in parts):
            # One dataset may have stacked what another has not.
            return take(Items(sample for part in parts for sample in samples(part)), order)
        if not pixels:
            return take(concatenate(*parts), order)
        concatenate(*(part[:0] if isinstance(part, torch.Tensor) else part for part in parts))  # Checks the forms.
        out = self._allocate(len(order), tuple(first.shape[1:]), first.dtype, self._target.channels_last)
        for rows, part in zip(self._groups, parts, strict=True):
            for row, picture in zip(rows.tolist(), part, strict=True):
                out[row] = picture
        return out

    def _unfinished(self, parts: Sequence[Unfinished]) -> Unfinished:
        from dali_torch.images.gpu.packing import join_crops

        columns, first = [part.column for part in parts], parts[0]
        require_equal([str(part.program.source) for part in parts])
        column = join_crops(columns, self._order, self._allocate) if first.program.source else self(*columns)
        ops = self(*(Items([part.program.ops] * len(part.keys)) for part in parts)) if self._own_ops else None
        return Unfinished(column, self(*(part.keys for part in parts)), first.program, ops)

    def _joined(self, files: list[Any]) -> Any:
        if isinstance(files[0], ArrayRows):
            return ArrayRows(np.concatenate([each.data[each.ids] for each in files]), self._order)
        return take(Items(chain(*files)), self._order)
