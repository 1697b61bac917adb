"""Files out of a tar archive, into memory. A member's path is never used as a path on disk."""

from __future__ import annotations

import lzma
import tarfile
import zlib
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import IO, BinaryIO, cast

from dali_torch.errors import DataError

_ADVICE = "Copy or download the archive again."


def read_members(stream: BinaryIO, file: str, names: Collection[str], limit: int) -> dict[str, bytes]:
    """The files with these base names, in whatever folder. All members together may hold `limit` bytes."""
    found: dict[str, bytes] = {}
    room = limit
    try:
        with tarfile.open(fileobj=stream) as archive:
            for member in archive:
                room -= member.size
                name = PurePosixPath(member.name).name
                if fault := _fault(member, room, limit):
                    raise DataError(f"its member {member.name!r} {fault}. {_ADVICE}", file)
                if member.isfile() and name in names:
                    if name in found:
                        raise DataError(f"it holds two files named {name!r}. Unpack it, and name one folder.", file)
                    found[name] = cast(IO[bytes], archive.extractfile(member)).read()
            # gzip checks its CRC only at the end of the stream, which lies past tar's padding.
            cast(IO[bytes], archive.fileobj).read(1 << 24)
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise DataError(f"it is damaged, or is not a tar archive ({reason}). {_ADVICE}", file) from error
    return found


def _fault(member: tarfile.TarInfo, room: int, limit: int) -> str | None:
    path = PurePosixPath(member.name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        return "lies outside the archive's folder"
    if not (member.isfile() or member.isdir()):
        return "is a link or a device"
    if member.size < 0 or room < 0:
        return f"claims {member.size:,} bytes, and the whole archive may hold {limit:,}"
    return None
