"""Why the parser refused a record, and what to write instead."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import replace

from dali_torch.batch.features import Blob, Bytes, Float32, Int64, Keyed, Raw, ValueList, value_count
from dali_torch.formats.contents import Contents, Malformed, Stored, read_contents

NOT_AN_EXAMPLE = "it is not a valid tf.train.Example. To get the payloads unparsed, use features=dt.Record()."
_NOUNS = {Bytes: "string", Float32: "float", Int64: "integer"}
_READERS: dict[type, str] = {Blob: "Image", Bytes: "Bytes or Text"}
_MAX_KEYS = 50


def explain(payload: bytes, feature: Keyed) -> str:
    """The cause, for a record in which `feature` could not be read."""
    try:
        contents = read_contents(payload)
    except Malformed:
        return NOT_AN_EXAMPLE
    sequence = isinstance(feature, ValueList) and feature.sequence
    if feature.key not in (contents.lists if sequence else contents.features):
        if payload and not contents.features and not contents.lists:
            return f"it has no feature {feature.key!r}, nor any other. If it is not an Example, use dt.Record()."
        return missing_key(feature.key, contents, _if_missing(feature))
    if not sequence:
        return _mismatch(repr(feature.key), contents.features[feature.key], feature) or NOT_AN_EXAMPLE
    steps = enumerate(contents.lists[feature.key])
    causes = (_mismatch(f"step {step} of {feature.key!r}", stored, feature) for step, stored in steps)
    return next(filter(None, causes), NOT_AN_EXAMPLE)


def missing_key(key: str, contents: Contents, advice: str) -> str:
    if key in contents.lists:
        return f"{key!r} is a SequenceExample's feature list. Read it with sequence=True."
    if key in contents.features:
        return f"{key!r} is not a feature list. Read it without sequence=True."
    return f"it has no feature {key!r}. {list_keys(key, [*contents.features, *contents.lists])} {advice}"


def list_keys(wanted: str, present: Collection[str]) -> str:
    """A sentence with the keys present, and one with the likeliest."""
    more = f" and {len(present) - _MAX_KEYS} more" if len(present) > _MAX_KEYS else ""
    guesses = "".join(f" Did you mean {key!r}?" for key in difflib.get_close_matches(wanted, list(present), n=1))
    return f"The keys present are {sorted(present)[:_MAX_KEYS]}{more}.{guesses}"


def _if_missing(feature: Keyed) -> str:
    if isinstance(feature, ValueList) and not isinstance(feature, Blob):
        ragged = replace(feature, shape=(None, *feature.shape[1:]), default=None)
        return f"If some records lack it, write {ragged}, or give it a default=."
    return "Every record must have it."


def _mismatch(what: str, stored: Stored, feature: Keyed) -> str | None:
    shape = feature.shape if isinstance(feature, ValueList | Raw) else ()
    variable, count = None in shape, value_count(shape)
    if stored.kind is None:
        if variable or getattr(feature, "default", None) is not None:
            return None
        return f"{what} has no value. {_if_missing(feature)}"
    found = f"{what} holds {stored.count} {_NOUNS[stored.kind]}{'' if stored.count == 1 else 's'}"
    sequence = isinstance(feature, ValueList) and feature.sequence
    fixed = stored.kind(feature.key, {0: (None,), 1: ()}.get(stored.count, (stored.count,)), sequence=sequence)
    if not isinstance(feature, (Bytes, Blob, Raw) if stored.kind is Bytes else stored.kind):
        return f"{found}, which {_READERS.get(type(feature), type(feature).__name__)} does not read. Write {fixed}."
    if isinstance(feature, Raw):
        size = count * feature.dtype.itemsize
        needs = f"a multiple of {size}" if variable else size
        fits = stored.size % size == 0 if variable else stored.size == size
        return None if fits else f"{what} holds {stored.size} bytes, but {feature} needs {needs}. Correct either one."
    if stored.count % count == 0 if variable else stored.count == count:
        return None
    needs = (
        "an Image is one" if isinstance(feature, Blob) else f"shape={shape} needs {'a multiple of ' * variable}{count}"
    )
    ragged = stored.kind(feature.key, (None,), sequence=sequence)
    return f"{found}, but {needs}. Write {fixed}{f', or {ragged} if the length varies' * (fixed != ragged)}."
