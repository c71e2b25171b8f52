"""Decompresses data once, into memory or an anonymous temporary file, for random access."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from isal import isal_zlib as zlib  # twice as fast as the standard library's zlib

from ctloc_db import forks
from ctloc_db.errors import UnavailableError
from ctloc_db.imaging.limits import MIB

_MAX_IN_MEMORY_BYTES = 32 * MIB
GZIP_MAGIC = b"\x1f\x8b"
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
RAW_DEFLATE = -zlib.MAX_WBITS


class DecompressedBuffer:
    """Bytes that threads can read at independent positions. The storage is freed with the object."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._lock = forks.Lock()
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        for block in blocks:
            try:
                self._file.write(block)
            except OSError as error:
                message = f"Cannot decompress into the temporary directory ({error.strerror}); set TMPDIR"
                raise UnavailableError(message) from None
        self.size = self._file.tell()
        if self.size > _MAX_IN_MEMORY_BYTES:  # closing the file in a child would move the shared offset
            forks.detach_after_fork(self._file)

    def __del__(self) -> None:
        self._file.close()

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self))

    def read_at(self, position: int, count: int) -> bytes:
        with self._lock:
            self._file.seek(position)
            return self._file.read(count)


class _Cursor(io.RawIOBase):
    def __init__(self, source: DecompressedBuffer) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._source.read_at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def inflate_stream(stream: IO[bytes], size: int, framing: int = GZIP_OR_ZLIB) -> Iterator[bytes]:
    """Yields at most `size` decompressed bytes, and fewer if `stream` is truncated.

    Raises `zlib.error` on corrupt data, including a wrong checksum directly after `size` bytes.
    """
    inflater = zlib.decompressobj(framing)
    compressed = b""
    while True:
        compressed = compressed or stream.read(64 * 1024)
        block = inflater.decompress(compressed, min(size, MIB) or 1)
        if not (block or compressed) or (block and not size):
            return
        yield block
        size -= len(block)
        compressed = inflater.unconsumed_tail
        if inflater.eof:
            if not size or framing == RAW_DEFLATE:
                return
            compressed, inflater = inflater.unused_data, zlib.decompressobj(framing)  # gzip's next member
