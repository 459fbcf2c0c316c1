"""Large copies at the speed of memory.

Copying into fresh memory costs more in page faults than in copying. Linux makes 512 times fewer
of them where it has been asked for huge pages, as NumPy does for its own arrays.
"""

import ctypes
import io
from collections.abc import Sequence

from mpcpack import _system

HUGE_BYTES = 4 << 20


def address_of(writable: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))


def fill(target: memoryview, chunks: Sequence[bytes | memoryview]) -> None:
    """Copies chunks, end to end, into memory that has not been touched yet."""
    if len(target) >= HUGE_BYTES:
        _system.prefer_huge_pages(target)
    offset = 0
    for chunk in chunks:
        target[offset : offset + len(chunk)] = chunk
        offset += len(chunk)


def join(chunks: Sequence[bytes | memoryview]) -> bytes:
    """`b"".join(chunks)`, faster when the result is large."""
    size = sum(map(len, chunks))
    if size < HUGE_BYTES:
        return b"".join(chunks)
    # As the only owner of its bytes, a BytesIO neither copies them in nor copies them out.
    stream = io.BytesIO(bytes(size))
    with stream.getbuffer() as target:
        fill(target, chunks)
    return stream.getvalue()
