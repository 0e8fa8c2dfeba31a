"""What an atomic change needs to know of HDF5's earliest file format, which h5py writes by default.

The superblock, in the file's first sector, points to the root group's header. A group's header points to a heap of
names and to a B-tree, whose leaves point to the members' headers. A change rewrites several of these blocks.

A shadow is a copy of the changed blocks and of those above them, placed after the end of the file. One write of
the superblock switches the file over to the shadow, and with that commits the change. Nothing then points to the
blocks themselves, so they can be rewritten in any order. A second write of the superblock switches back.
"""

import io
import os
import struct
from collections.abc import Iterator
from typing import Any

SUPERBLOCK_BYTES, UNDEFINED = 96, 2**64 - 1
_SIGNATURE = b"\x89HDF\r\n\x1a\n\0"  # with version 0
_END_AT, _ROOT_ENTRY_AT, _ENTRY_BYTES = 40, 56, 40
# Types of header messages.
_LINK_INFO, _LAYOUT, _CONTINUATION, _SYMBOL_TABLE, _ATTRIBUTE_INFO = 0x02, 0x08, 0x10, 0x11, 0x15


class OtherFormatError(Exception):
    """The file uses one of HDF5's later structures, which have checksums and other indexes."""


class Overlay(io.RawIOBase):
    """A file for h5py that reads from the disk and keeps its changes in memory."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._original_size, self.size, self._position = descriptor, size, size, 0
        self._writes: list[tuple[int, bytes]] = []
        self.visited: set[int] = set()  # the addresses of the blocks that HDF5 has read or written

    def original(self, offset: int, count: int) -> bytes:
        on_disk = min(count, self._original_size - offset)
        return (os.pread(self._descriptor, on_disk, offset) if on_disk > 0 else b"").ljust(count, b"\0")

    def at(self, offset: int, count: int) -> bytearray:
        content = bytearray(self.original(offset, count))
        for start, written in self.changes(offset, offset + count):
            content[start - offset : start - offset + len(written)] = written
        return content

    def changes(self, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """The writes within a range, in their order."""
        for offset, written in self._writes:
            if offset < stop and start < offset + len(written):
                yield max(offset, start), written[max(start - offset, 0) : stop - offset]

    def put(self, offset: int, content: bytes) -> None:
        self._writes.append((offset, content))
        self.size = max(self.size, offset + len(content))

    def readinto(self, buffer: Any) -> int:
        self.visited.add(self._position)
        view = memoryview(buffer).cast("B")
        view[:] = self.at(self._position, len(view))
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        self.visited.add(self._position)
        self.put(self._position, content := bytes(buffer))
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size


def end_of_file(file: Overlay) -> int:
    """Where the superblock says that the file ends."""
    block = file.at(0, SUPERBLOCK_BYTES)
    if not block.startswith(_SIGNATURE) or block[13:15] != b"\x08\x08" or _address(block, 48) != UNDEFINED:
        raise OtherFormatError
    return _address(block, _END_AT)


def point_dataset_at(file: Overlay, header: int, offset: int) -> None:
    """Sets where the values of a contiguous dataset lie."""
    blocks = [_first_block(file, header)]
    for address, size, start in blocks:
        block = file.at(address, size)
        for kind, at in _messages(block, start):
            if kind == _CONTINUATION:
                blocks.append((_address(block, at), _address(block, at + 8), 0))
            elif kind == _LAYOUT and block[at : at + 2] == b"\x03\x01":
                file.put(address + at + 2, struct.pack("<Q", offset))
                return
    raise OtherFormatError


def shadow(file: Overlay) -> tuple[bytes, bytes]:
    """The shadow of a changed file, which belongs at its end, and the superblock that switches to it."""
    end_of_file(file)
    superblock = file.at(0, SUPERBLOCK_BYTES)
    copier = _Copier(file, *struct.unpack_from("<HH", superblock, 16))
    copier.entry(superblock, _ROOT_ENTRY_AT)
    content = copier.finish()
    struct.pack_into("<Q", superblock, _END_AT, file.size + len(content))
    return content, bytes(superblock)


class _Copier:
    """Copies the blocks that HDF5 visited, from the root down, and points the copies to one another."""

    def __init__(self, file: Overlay, leaf_half: int, node_half: int) -> None:
        self._file, self._end = file, file.size
        self._leaf_bytes, self._node_bytes = 8 + 2 * leaf_half * _ENTRY_BYTES, 32 + 32 * node_half
        self._moved: dict[int, int] = {}
        self._blocks: list[bytearray] = []
        self._nodes: list[bytearray] = []

    def finish(self) -> bytes:
        for node in self._nodes:
            for at in 8, 16:  # its neighbours
                struct.pack_into("<Q", node, at, self._moved.get(sibling := _address(node, at), sibling))
        return b"".join(self._blocks)

    def entry(self, block: bytearray, at: int) -> None:
        """A group's entry for one member."""
        if (header := _address(block, at + 8)) in self._file.visited:
            if header not in self._moved:
                self._header(*_first_block(self._file, header))
            # The rest of an entry only caches addresses from the header.
            block[at + 8 : at + _ENTRY_BYTES] = struct.pack("<Q24x", self._moved[header])

    def _copy(self, address: int, size: int) -> bytearray:
        self._moved[address], self._end = self._end, self._end + size
        self._blocks.append(self._file.at(address, size))
        return self._blocks[-1]

    def _header(self, address: int, size: int, start: int) -> int:
        block = self._copy(address, size)
        for kind, at in _messages(block, start):
            if kind in (_LINK_INFO, _ATTRIBUTE_INFO):
                raise OtherFormatError
            if kind == _CONTINUATION:
                struct.pack_into("<Q", block, at, self._header(_address(block, at), _address(block, at + 8), 0))
            elif kind == _SYMBOL_TABLE:
                struct.pack_into("<QQ", block, at, self._node(_address(block, at)), self._heap(_address(block, at + 8)))
        return self._moved[address]

    def _heap(self, address: int) -> int:
        block = self._copy(address, 32)
        self._copy(names := _address(block, 24), _address(block, 8))
        struct.pack_into("<Q", block, 24, self._moved[names])
        return self._moved[address]

    def _node(self, address: int) -> int:
        """Every inner node is copied, since neighbours point to one another. There is one for some 60 members."""
        self._nodes.append(block := self._copy(address, self._node_bytes))
        level, children = struct.unpack_from("<BH", block, 5)
        for at in range(32, 32 + 16 * children, 16):
            struct.pack_into("<Q", block, at, (self._node if level else self._leaf)(_address(block, at)))
        return self._moved[address]

    def _leaf(self, address: int) -> int:
        if address not in self._file.visited:
            return address
        block = self._copy(address, self._leaf_bytes)
        for number in range(struct.unpack_from("<H", block, 6)[0]):
            self.entry(block, 8 + number * _ENTRY_BYTES)
        return self._moved[address]


def _address(block: bytearray, at: int) -> int:
    return int.from_bytes(block[at : at + 8], "little")


def _first_block(file: Overlay, header: int) -> tuple[int, int, int]:
    """The address and size of a header's first block, and where in that its messages start."""
    version, size = struct.unpack("<B7xI", file.at(header, 12))
    if version != 1:
        raise OtherFormatError
    return header, 16 + size, 16


def _messages(block: bytearray, at: int) -> Iterator[tuple[int, int]]:
    """The type of each message in a block of a header, and where its content starts."""
    while at + 8 <= len(block):
        kind, size = struct.unpack_from("<HH", block, at)
        yield kind, at + 8
        at += 8 + size
