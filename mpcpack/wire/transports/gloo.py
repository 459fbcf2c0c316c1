"""Messages over gloo's point-to-point calls.

A direct exchange takes a tenth of the time of gloo's all-reduce. Gloo sends only to a receiver
that has offered a buffer, and accepts a message smaller than the buffer. So each process keeps a
few buffers on offer, and a small message travels in one hop. A large body follows its header.
"""

import struct
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from mpcpack.wire.transports.interface import Bytes, LinkLost

_FRAME_BYTES = 1 << 16
_OFFERED_FRAMES = 3
_UNCONFIRMED_FRAMES = 64
_FRAME_TAG, _BODY_TAG = 0x6D7001, 0x6D7002  # clear of the tags that programs choose
_PREFIX = struct.Struct("<HHQ")  # header length, parts that follow the frame, body length


class GlooTransport:
    def __init__(self, group: Any, peers: Iterable[int]) -> None:
        self._group = group
        self._offers: dict[int, deque[tuple[Any, torch.Tensor, Bytes]]] = {}
        # (gloo's handle, how many messages the peer must have taken for it to complete)
        self._sending: dict[int, deque[tuple[Any, int]]] = {}
        self._sent: dict[int, int] = {}
        self._lent_until: dict[int, int] = {}  # the last message that reads the caller's memory
        for peer in peers:
            self._offers[peer], self._sending[peer] = deque(), deque()
            self._sent[peer] = self._lent_until[peer] = 0
            for _ in range(_OFFERED_FRAMES):
                frame = torch.empty(_FRAME_BYTES, dtype=torch.uint8)
                work = group.recv([frame], peer, _FRAME_TAG)
                self._offers[peer].append((work, frame, frame.numpy()))

    def send(self, peer: int, header: bytes, parts: Sequence[Bytes]) -> None:
        size = sum(map(len, parts))
        number = self._sent[peer] = self._sent[peer] + 1
        inline: list[Any] = list(parts)
        following: list[Bytes] = []
        if _PREFIX.size + len(header) + size > _FRAME_BYTES:
            following = [part for part in parts if len(part)]
            if len(following) > 1024:  # their lengths would not fit the frame
                following = [np.concatenate(following)]
            inline = [np.array([len(part) for part in following], dtype="<u8")]
            self._lent_until[peer] = number
        frame = bytearray().join([_PREFIX.pack(len(header), len(following), size), header, *inline])
        sending = self._sending[peer]
        try:
            work = self._group.send([torch.frombuffer(frame, dtype=torch.uint8)], peer, _FRAME_TAG)
            sending.append((work, number - _OFFERED_FRAMES))
            for part in following:
                sending.append(
                    (self._group.send([torch.from_numpy(part)], peer, _BODY_TAG), number)
                )
        except RuntimeError as error:
            raise LinkLost(peer) from error

    def receive(self, peer: int) -> tuple[bytes, Bytes]:
        offers = self._offers[peer]
        work, frame, content = offers.popleft()
        try:
            work.wait()
            header_size, following, size = _PREFIX.unpack_from(content.data)
            start = _PREFIX.size + header_size
            header = content[_PREFIX.size : start].tobytes()
            if following:
                lengths = content[start : start + 8 * following].copy().view("<u8").tolist()
                body = self._receive_body(peer, lengths)
            else:
                body = content[start : start + size].copy()
            offers.append((self._group.recv([frame], peer, _FRAME_TAG), frame, content))
        except RuntimeError as error:
            raise LinkLost(peer) from error
        return header, body

    def _receive_body(self, peer: int, lengths: list[int]) -> Bytes:
        body = np.empty(sum(lengths), dtype=np.uint8)
        parts = torch.from_numpy(body).split(lengths)
        for work in [self._group.recv([part], peer, _BODY_TAG) for part in parts]:
            work.wait()
        return body

    def backlog(self, peer: int) -> int:
        sending = self._sending[peer]
        if len(sending) > _UNCONFIRMED_FRAMES:
            return max(self._lent_until[peer], sending[-_UNCONFIRMED_FRAMES // 2 - 1][1], 1)
        return self._lent_until[peer]

    def settle(self, peer: int) -> None:
        sending, taken = self._sending[peer], self.backlog(peer)
        try:
            for _ in range(len(sending)):
                work, needs = sending.popleft()
                if needs <= taken:
                    work.wait()
                else:
                    sending.append((work, needs))
        except RuntimeError as error:
            raise LinkLost(peer) from error
        self._lent_until[peer] = 0
