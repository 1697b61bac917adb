"""What a file format that holds records end to end must offer, for them to be indexed and read in any order."""

from collections.abc import Iterable
from typing import Any, Protocol

from dali_torch.native.jit import I64, U8

SNIFF_SIZE = 512


class Container(Protocol):
    """`name` is the file's, for errors. A record's framing is all that the format stores around its payload."""

    suffix: str  # Ends the names of its files in the cache, so that no format reads another's.

    def is_compressed(self, head: bytes, name: str) -> bool:
        """Whether a file that begins with these `SNIFF_SIZE` bytes is GZIP or ZLIB. Raises if it is another format."""

    def scan(self, chunks: Iterable[bytes], name: str, most: int | None = None) -> I64:
        """The n + 1 boundaries of the framed records in a plain stream, from 0 to its length.

        It raises `compression.too_many_records` soon after it has found more than `most`.
        """

    def unframe(self, buffer: U8, starts: I64, sizes: I64) -> tuple[I64, I64]:
        """The starts and sizes of the payloads of framed records. Raises `BadRow` for the first that is damaged."""


class Observer(Protocol):
    """Looks at a file's plain bytes while they are scanned. What it finds is kept with the index."""

    def feed(self, chunk: bytes) -> None: ...

    def findings(self) -> Any:
        """As JSON can hold them."""
