"""Pictures in the modes that the decoder does not render: RGBA, and each file's own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import PIL.Image

from dali_torch.batch.columns import Items
from dali_torch.batch.deferred import Output, Pictures, Target, Transform
from dali_torch.batch.memory import Allocate
from dali_torch.batch.per_sample import as_tensor, call, stack
from dali_torch.batch.seeding import Seeder
from dali_torch.images.decode import decoder_settings, opened
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.plan import Form, Plan
from dali_torch.order.draws import Draws


def steps_of(transform: Transform | None) -> Sequence[Transform]:
    return () if transform is None else (transform,)


def _whole(transform: Transform | None) -> Plan:
    steps = tuple(steps_of(transform))
    unknown, summary = tuple(enumerate(map(id, steps))), "per sample: all" if steps else "no transform"
    return Plan(Frame(), steps, Form(SampleType.PIL, 0, None), (), unknown=unknown, summary=summary)


class WholePipeline:
    """Like `Pipeline`, but each picture is decoded whole, and its transforms run as they are."""

    size, fixed_size, grain = None, False, 64
    decodes, obstacle = False, "only RGB and grey pictures can be decoded on a GPU"

    def __init__(self, columns: dict[int, Pictures], target: Target) -> None:
        self.target, self.mode = target, next(iter(columns.values())).mode
        self.transforms = [column.transform for column in columns.values()]
        self.plans = dict(zip(columns, map(_whole, self.transforms), strict=True))
        self.per_sample = any(own.per_sample for own in self.plans.values())
        self.key: object = self.mode, self.plans, decoder_settings()
        self._seeder = Seeder(*self.transforms)

    def warm(self) -> None:
        """It has nothing to compile ahead."""

    def run(self, files: Any, draws: Draws, allocate: Allocate) -> dict[int, Any]:
        pictures, made = opened(files, self.mode), {}
        with self._seeder.borrowed() if self.per_sample else nullcontext(lambda key: None) as seed:
            for tag, own in self.plans.items():
                rows = Items()
                for row, key in enumerate(draws.child(tag).keys.tolist()):
                    image = pictures.own(row)
                    seed(key)
                    rows.append(call(own.per_sample, image, row))
                if self.target.output is Output.BATCH:
                    made[tag] = stack(rows, allocate, self.target.channels_last)
                else:
                    made[tag] = Items(as_tensor(each) if isinstance(each, PIL.Image.Image) else each for each in rows)
        return made
