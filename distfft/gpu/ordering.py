"""Puts our work after the caller's, and the caller's next work after ours, without making the host wait."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from distfft.gpu.device import Device
from distfft.gpu.memory import Block, Lease, Pool


@dataclass(frozen=True)
class Storage:
    """What all views of one array have in common."""

    device: Device
    pool: Pool
    owner: Any
    # For another library's array: the stream that it named, and whether we can follow its streams at all.
    streams: frozenset[int] = frozenset()
    followed: bool = True

    @property
    def block(self) -> Block | None:
        return self.owner.block if isinstance(self.owner, Lease) else None


class CallersOrder:
    """Where an array's library has streams that we do not know, the host waits instead."""

    def __init__(self, storages: Iterable[Storage], devices: Iterable[Device] = ()) -> None:
        self._streams = {device: device.callers_streams() for device in devices}
        self._blind: set[Device] = set()
        for storage in storages:
            if storage.device not in self._streams:
                self._streams[storage.device] = storage.device.callers_streams()
            self._streams[storage.device] |= storage.streams
            if not storage.followed or ((block := storage.block) and block.unfollowed):
                self._blind.add(storage.device)

    def begin(self) -> None:
        for device, streams in self._streams.items():
            if device in self._blind:
                device.finish_all_streams()
            else:
                device.follow(streams)

    def end(self) -> None:
        for device, streams in self._streams.items():
            if device in self._blind:
                device.finish()
            else:
                device.lead(streams)

    __enter__ = begin

    def __exit__(self, *exception: object) -> None:
        self.end()
