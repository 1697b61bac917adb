"""Columns and protobuf messages as plain lists, for comparing one with the other."""

from itertools import pairwise

from tfrecord import example_pb2

from dali_torch.batch.features import Ragged


def rows(column):
    if isinstance(column, Ragged):
        values = rows(column.values)
        return [values[start:stop] for start, stop in pairwise(column.offsets.tolist())]
    return column.tolist() if hasattr(column, "tolist") else list(column)


def expected(payload, feature):
    """What protobuf finds for a feature whose shape has at most one extent."""

    def values(stored):
        kind = stored.WhichOneof("kind")
        found = list(getattr(stored, kind).value) if kind else []
        return found if feature.shape else found[0]

    message = example_pb2.SequenceExample.FromString(payload)
    if feature.sequence:
        return [values(step) for step in message.feature_lists.feature_list[feature.key].feature]
    return values(message.context.feature[feature.key])
