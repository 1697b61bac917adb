"""CIFAR's files, in the Python (pickle) and the binary version.

A batch is parsed into planar pictures, uint8 `[N, 3, 32, 32]`, and their labels. `file` only names the bytes in errors.
"""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_torch.errors import DataError

PLANES = (3, 32, 32)
PICTURE_BYTES = math.prod(PLANES)
_ADVICE = "Copy or download the file again."


def parse_python_batch(content: bytes, file: str, class_count: int) -> tuple[np.ndarray, list[int]]:
    entries = _unpickle(content, file)
    data = _entry(entries, file, "data")
    labels = _entry(entries, file, "labels", "fine_labels")
    if not isinstance(data, np.ndarray) or data.dtype != np.uint8 or data.shape[1:] != (PICTURE_BYTES,):
        found = f"{data.dtype} {list(data.shape)}" if isinstance(data, np.ndarray) else f"a {type(data).__name__}"
        raise DataError(f"its 'data' is {found}, not uint8 [N, {PICTURE_BYTES}]. {_ADVICE}", file)
    if isinstance(labels, np.ndarray):
        labels = labels.tolist()
    if not isinstance(labels, list | tuple) or len(labels) != len(data):
        raise DataError(f"it does not hold one label for each of its {len(data)} pictures. {_ADVICE}", file)
    return data.reshape(-1, *PLANES), _checked_labels(labels, file, class_count)


def parse_python_classes(content: bytes, file: str, key: str) -> list[str]:
    names = _entry(_unpickle(content, file), file, key)
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str | bytes) for name in names):
        raise DataError(f"its {key!r} is not a list of class names. {_ADVICE}", file)
    return [_text(name) for name in names]


def parse_binary_batch(content: bytes, file: str, class_count: int, label_bytes: int) -> tuple[np.ndarray, list[int]]:
    """Each record is `label_bytes` labels, of which the last is the finest, and then a picture."""
    size = label_bytes + PICTURE_BYTES
    if not content or len(content) % size:
        raise DataError(f"its {len(content):,} bytes are not one or more records of {size:,} bytes. {_ADVICE}", file)
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    labels = _checked_labels(records[:, label_bytes - 1].tolist(), file, class_count)
    return records[:, label_bytes:].reshape(-1, *PLANES), labels


def parse_binary_classes(content: bytes, file: str) -> list[str]:
    names = [name for line in content.splitlines() if (name := _text(line.strip()))]
    if not names:
        raise DataError(f"it holds no class names. {_ADVICE}", file)
    return names


def interleave(batches: Sequence[np.ndarray]) -> np.ndarray:
    """Planar batches as one new array, `[N, 32, 32, 3]`."""
    pictures = np.empty((sum(map(len, batches)), *PLANES[1:], PLANES[0]), np.uint8)
    # Copying by channel gives NumPy long inner loops; a transposed copy would loop over 3 bytes at a time.
    for channel in range(PLANES[0]):
        np.concatenate([batch[:, channel] for batch in batches], out=pictures[..., channel])
    return pictures


def _checked_labels(labels: Sequence[Any], file: str, class_count: int) -> list[int]:
    for record, label in enumerate(labels):
        if type(label) is not int or not 0 <= label < class_count:
            raise DataError(f"its label is {label!r:.40}, not one of 0 to {class_count - 1}. {_ADVICE}", file, record)
    return list(labels)


def _text(value: Any) -> Any:
    return value.decode("latin1") if isinstance(value, bytes) else value


def _entry(entries: dict[Any, Any], file: str, *keys: str) -> Any:
    for key in keys:
        if key in entries:
            return entries[key]
    raise DataError(f"it has no {' or '.join(map(repr, keys))}, only {list(entries)!r:.200}. {_ADVICE}", file)


def _unpickle(content: bytes, file: str) -> dict[Any, Any]:
    try:
        entries = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {_text(key): value.array if isinstance(value, _Array) else value for key, value in entries.items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"it is not a pickle of CIFAR data ({error}). {_ADVICE}", file) from error


# NumPy's own constructors would let a pickle forge object pointers or ask for any amount of memory. The stand-ins below
# make only arrays of numbers, and only from bytes that the file holds.


class _Dtype:
    def __init__(self, code: str | bytes, *flags: Any) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "uif":
            raise pickle.UnpicklingError(f"arrays of {self.dtype} are not allowed")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(_text(state[1]))


class _Array:
    def __init__(self, *placeholders: Any) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, buffer = state
        self.array = _from_buffer(buffer, dtype, shape, "F" if is_fortran else "C").array


def _from_buffer(buffer: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _Array:
    result = _Array()
    result.array = np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order)
    return result


def _scalar(dtype: _Dtype, buffer: bytes) -> int | float:
    return np.frombuffer(buffer, dtype.dtype).item()


def _encode(text: str, encoding: str) -> bytes:
    """Python 3 writes bytes as a call of `_codecs.encode(text, "latin1")` in protocols below 3."""
    return text.encode("latin1")


_ALLOWED = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _encode,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if allowed is None:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, which is not allowed")
        return allowed
