"""Large copies at the speed of memory.

Copying into fresh memory costs more in page faults than in copying. Linux makes 512 times fewer
of them where it has been asked for huge pages, as NumPy does for its own arrays.
"""

import ctypes
import io
import mmap
from collections.abc import Sequence

HUGE_BYTES = 4 << 20

_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def address_of(writable: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))


def fill(target: memoryview, chunks: Sequence[bytes | memoryview]) -> None:
    """Copies chunks, end to end, into memory that has not been touched yet."""
    if _madvise is not None and len(target) >= HUGE_BYTES:
        start = address_of(target)
        skip = -start % mmap.PAGESIZE
        length = (len(target) - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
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
