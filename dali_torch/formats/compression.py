"""GZIP and ZLIB streams, whatever they hold."""

import zlib
from collections.abc import Iterable, Iterator

from dali_torch.errors import DataError

# A file may inflate to the allowance plus the ratio times its compressed bytes. Deflate reaches 1,032 to 1.
INFLATION_ALLOWANCE = 2**31
INFLATION_RATIO = 200
RECORD_ALLOWANCE, _RECORDS_PER_BYTE = 2**22, 4
_INFLATE_STEP = 2**15  # Compressed bytes a call, which bounds its output at 33 MB.


def most_records(compressed_size: int) -> int:
    """How many records a compressed file may hold. Each takes memory in the index, however well it compresses."""
    return RECORD_ALLOWANCE + _RECORDS_PER_BYTE * compressed_size


def too_many_records(name: str, most: int) -> DataError:
    cause = f"it holds more than {most:,} records, the limit for a compressed file of its size."
    return DataError(f"{cause} If it is sound, decompress it first.", name)


def begins_compressed(head: bytes) -> bool:
    try:
        zlib.decompressobj().decompress(head)
    except zlib.error:
        return head.startswith(b"\x1f\x8b\x08")
    return len(head) >= 8


def inflate(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """The plain bytes of a GZIP or ZLIB stream of any number of members. Damage raises `zlib.error`."""
    member = None
    room = INFLATION_ALLOWANCE
    for chunk in chunks:
        for at in range(0, len(chunk), _INFLATE_STEP):
            data = chunk[at : at + _INFLATE_STEP]
            room += INFLATION_RATIO * len(data)
            while data := data if member else data.lstrip(b"\0"):  # Zeros may pad a member.
                member = member or zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either header.
                plain = member.decompress(data)
                room -= len(plain)
                if room < 0:
                    limit = f"{INFLATION_ALLOWANCE >> 30} GiB plus {INFLATION_RATIO} times its size"
                    raise DataError(
                        f"it inflates past the limit of {limit}. If it is sound, decompress it first.", name
                    )
                yield plain
                data = member.unused_data
                if member.eof:
                    member = None
    if member:
        raise zlib.error("it is cut short")
