"""Records that hold their own number."""

import dali_torch as dt
from tests.records import example, write_records


def write_numbered(path, size):
    return write_records(path, (example(id=n, name=f"n{n}", boxes=[n] * (n % 3 + 1)) for n in range(size)))


def numbered(path, **options):
    return dt.TFRecordDataset(str(path), features={"id": dt.Int64("id")}, **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(steps):
    return [sample for step in steps for sample in step]
