"""Notes what the fast path draws for each sample, and has torchvision do that with the same parameters."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from dali_torch.images.joint.canvas import Canvas
from dali_torch.images.joint.iou_crop import IoUCrop
from dali_torch.images.joint.steps import Clamp, Paint, Sanitize, Turn
from dali_torch.images.ops import affine
from dali_torch.images.ops.distort import Distort

_FILTERS = v2.InterpolationMode.NEAREST, v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC
_PADDINGS = "constant", "edge", "reflect", "symmetric"


def on_each(function, fill=None, **arguments):
    """A step that calls one of torchvision's functionals on all that is not a label."""

    def leaf(value):
        if type(value) is torch.Tensor:
            return value
        filled = {} if fill is None else {"fill": fill.get(type(value), fill["others"])}
        return function(value, **arguments, **filled)

    return partial(tree_map, leaf)


def iou_crop(top, left, height, width, sample):
    x, y = (sample[1]["boxes"][:, :2] + sample[1]["boxes"][:, 2:]).T / 2
    within = (left < x) & (x < left + width) & (top < y) & (y < top + height)
    params = {"top": top, "left": left, "height": height, "width": width, "is_within_crop_area": within}
    return on_each(v2.RandomIoUCrop().transform, params=params)(sample)


def distort(row):
    given = [None if np.isnan(value) else float(value) for value in row[:5]]
    names = "brightness_factor", "contrast_factor", "saturation_factor", "hue_factor"
    params = dict(zip(names, given, strict=False)) | {"contrast_factor": given[1] or given[4]}
    params |= {"contrast_before": given[1] is not None, "channel_permutation": row[5:].astype(int).tolist()}
    return on_each(v2.RandomPhotometricDistort().transform, params=params)


def sanitize(step):
    """torchvision must be told of each list of labels, and kept from the mask of classes."""

    def getter(sample):
        return sample[1]["labels"], sample[1]["crowd"], sample[1]["points"]

    def run(*inputs):
        image, given = inputs if len(inputs) > 1 else inputs[0]
        _, target = v2.SanitizeBoundingBoxes(step.min_size, step.min_area, getter)(image, given | {"classes": None})
        points = tv_tensors.wrap(target["points"], like=given["points"])
        return image, target | {"points": points, "classes": given["classes"]}

    return run


class Replay:
    """`steps[row]` are functions of a sample. `fill` is the dict that the transforms were given."""

    def __init__(self, monkeypatch, fill):
        self.steps, self._fill, self._move = defaultdict(list), fill, None
        for owner, name, note in [
            (Canvas, "make", self._make),
            (Canvas, "crop", self._crop),
            (Canvas, "pad", self._pad),
            (Canvas, "resize", self._resize),
            (Canvas, "flip", self._flip),
            (Turn, "make", lambda step, canvas, _: vars(self).update(_turn=(step, canvas))),
            (affine, "inverse_maps", self._affine),
            (Paint, "make", self._paint),
            (Sanitize, "make", lambda step, canvas, _: self._add(canvas, lambda: sanitize(step))),
            (Clamp, "make", self._clamp),
        ]:
            monkeypatch.setattr(owner, name, self._noting(getattr(owner, name), note))

    @staticmethod
    def _noting(original, note):
        return lambda *args, **kwargs: (note(*args, **kwargs), original(*args, **kwargs))[1]

    def __call__(self, row, sample):
        for step in self.steps[row]:
            sample = step(sample)
        return sample

    def _add(self, canvas, step, *values):
        rows = canvas.rows.tolist()
        columns = [np.broadcast_to(each, (len(rows), *np.shape(each)[-1:])).tolist() for each in values]
        for row, *own in zip(rows, *columns, strict=True):
            self.steps[row].append(step(*own))

    def _make(self, canvas, move, *_):
        self._move = move

    def _crop(self, canvas, start, size):
        def step(start, size, before):
            if not isinstance(self._move, IoUCrop):
                return on_each(F.crop, top=start[0], left=start[1], height=size[0], width=size[1])
            return tuple if size == before else partial(iou_crop, *start, *size)

        self._add(canvas, step, start, size, canvas.sizes)

    def _pad(self, canvas, before, after, padding):
        def step(before, after):
            return on_each(F.pad, self._fill, padding=[*before[::-1], *after[::-1]], padding_mode=_PADDINGS[padding])

        self._add(canvas, step, before, after)

    def _resize(self, canvas, size, method, as_pillow):
        self._add(canvas, lambda size: on_each(F.resize, size=size, interpolation=_FILTERS[method]), size)

    def _flip(self, canvas, axis, chosen):
        flip = on_each((F.vertical_flip, F.horizontal_flip)[axis])
        self._add(canvas, lambda chosen: flip if chosen[0] else tuple, chosen[:, None])

    def _affine(self, angle, shift, scale, shear, centre):
        step, canvas = self._turn

        def make(row):
            return on_each(
                F.affine,
                self._fill,
                angle=row[0],
                shear=row[1:3],
                translate=row[3:5],
                scale=row[5],
                center=step.affine.centre and list(step.affine.centre),
                interpolation=_FILTERS[step.affine.warp.method],
            )

        self._add(canvas, make, np.stack([*np.degrees([angle, *shear]), *shift, scale], 1))

    def _paint(self, step, canvas, draws):
        assert isinstance(step.op, Distort)
        self._add(canvas, lambda row: distort(np.array(row)), step.op.draw(draws, (3, 0, 0)))

    def _clamp(self, step, canvas, _):
        self._add(canvas, v2.ClampBoundingBoxes if step.boxes else v2.ClampKeyPoints)


def assert_same_target(ours, theirs):
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        assert type(ours[key]) is type(value), key
        if not isinstance(value, torch.Tensor):
            assert ours[key] == value, key
            continue
        points = isinstance(value, tv_tensors.BoundingBoxes | tv_tensors.KeyPoints) or value.is_floating_point()
        torch.testing.assert_close(
            ours[key].data, value.data, atol=0.01 * points, rtol=0, msg=lambda text, key=key: f"{key}: {text}"
        )
        assert tuple(getattr(ours[key], "canvas_size", ())) == tuple(getattr(value, "canvas_size", ()))
        assert getattr(ours[key], "format", None) == getattr(value, "format", None)
