"""What an atomic change needs to know of HDF5's file format.

The superblock, in the file's first sector, points to the root group's header. A group's header leads to its members'
headers through indexes: heaps of names, and B-trees. A change rewrites several of these blocks.

A shadow is a copy of the changed groups and of those above them, placed after the end of the file. One write of the
superblock switches the file over to the shadow, and with that commits the change. Nothing then points to the blocks
themselves, so they can be rewritten in any order. A second write of the superblock switches back.

In the earliest format, h5py's default, the shadow has copies of the indexes. In the later ones, as in netCDF-4, it
does without: there a group may list its links in its header.
"""

import io
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

UNDEFINED = 2**64 - 1
_SIGNATURE, _ENTRY_BYTES = b"\x89HDF\r\n\x1a\n", 40
# Types of header messages.
_NIL, _LINK_INFO, _LINK, _LAYOUT, _CONTINUATION, _SYMBOL_TABLE, _ATTRIBUTE_INFO = 0, 2, 6, 8, 0x10, 0x11, 0x15


class OtherFormatError(Exception):
    """The file uses a feature that a shadow cannot stand in for."""


class Link(NamedTuple):
    """A member of a group."""

    name: bytes
    kind: int  # as HDF5 numbers them
    target: int | bytes  # a header's address, or the stored value of a soft or external link
    order: int | None  # of creation, if the group tracks that
    character_set: int


class Overlay(io.RawIOBase):
    """A file for h5py that reads from the disk and keeps its changes in memory."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self.original_size, self.size, self._position = descriptor, size, size, 0
        self._writes: list[tuple[int, bytes]] = []
        self.visited: set[int] = set()  # the addresses of the blocks that HDF5 has read or written

    def original(self, offset: int, count: int) -> bytes:
        on_disk = min(count, self.original_size - offset)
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


def is_marked_open(file: Overlay, start: int) -> bool:
    """Whether the superblock at `start` says that a program is writing the file. Only version 3 tells."""
    block = file.at(start, 12)
    return block[8] == 3 and block[11] != 0


class Superblock:
    """The file's first bytes, which say where it ends and where its root group is."""

    def __init__(self, file: Overlay) -> None:
        block = file.at(0, 96)
        self.is_earliest = block[8] == 0
        sizes_at, extension_at, self._end_at, size = (13, 48, 40, 96) if self.is_earliest else (9, 20, 28, 48)
        # Without the signature here, a user block comes first. An extension holds lists of free space, or the like.
        known = block.startswith(_SIGNATURE) and block[8] in (0, 2, 3) and block[sizes_at : sizes_at + 2] == b"\x08\x08"
        if not known or _address(block, extension_at) != UNDEFINED:
            raise OtherFormatError
        self.content, self.end = block[:size], _address(block, self._end_at)
        self.root = _address(block, 64 if self.is_earliest else 36)
        # Half of the most members in a leaf of the earliest format's B-trees, and of the children of an inner node.
        self.halves = struct.unpack_from("<HH", block, 16) if self.is_earliest else (4, 16)

    def switched(self, root: int, end: int) -> bytes:
        block = self.content.copy()
        struct.pack_into("<Q", block, self._end_at, end)
        if self.is_earliest:
            return bytes(block[:64]) + struct.pack("<Q24x", root)
        return _with_checksum(bytes(block[:36]) + struct.pack("<Q", root))


@dataclass
class _Message:
    kind: int
    attributes: bytes  # its flags, and what follows them in its prefix
    content: bytes
    address: int = 0  # of the content
    block: tuple[int, int] = (0, 0)  # the address and size of the block that holds it


class _Header:
    """An object's messages, from all blocks of its header. Version 2 has checksums, and version 1 padding."""

    def __init__(self, file: Overlay, address: int) -> None:
        self._start = start = bytes(file.at(address, 34))
        self.has_checksums = start.startswith(b"OHDR\x02")
        if self.has_checksums:
            flags = start[5]
            self._size_at, width = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10), 1 << (flags & 3)
            self._prefix = struct.Struct("<BH3s" if flags & 4 else "<BH1s")
            first, size = self._size_at + width, int.from_bytes(start[self._size_at :][:width], "little")
        elif start[0] == 1:
            self._prefix, first, size = struct.Struct("<HH4s"), 16, int.from_bytes(start[8:12], "little")
        else:
            raise OtherFormatError
        margin = 4 * self.has_checksums
        self.messages: list[_Message] = []
        blocks = [(address, first + size + margin, first)]
        for address, size, at in blocks:
            block = bytes(file.at(address, size))
            while at + self._prefix.size <= size - margin:
                kind, length, attributes = self._prefix.unpack_from(block, at)
                content = block[(at := at + self._prefix.size) : at + length]
                if kind == _CONTINUATION:
                    blocks.append((_address(content, 0), _address(content, 8), margin))
                elif kind != _NIL:
                    self.messages.append(_Message(kind, attributes, content, address + at, (address, size)))
                at += length

    def find(self, kind: int) -> _Message | None:
        return next((message for message in self.messages if message.kind == kind), None)

    def in_one_block(self) -> bytes:
        pieces: list[bytes] = []
        for message in self.messages:
            content = message.content + bytes(0 if self.has_checksums else -len(message.content) % 8)
            pieces += self._prefix.pack(message.kind, len(content), message.attributes), content
        body = b"".join(pieces)
        if not self.has_checksums:
            return struct.pack("<BxH4sI4x", 1, len(self.messages), self._start[4:8], len(body)) + body
        start = self._start[:5] + bytes([self._start[5] | 3]) + self._start[6 : self._size_at]
        return _with_checksum(start + struct.pack("<Q", len(body)) + body)


def point_dataset_at(file: Overlay, address: int, offset: int) -> None:
    """Sets where the values of a contiguous dataset lie."""
    header = _Header(file, address)
    if not (layout := header.find(_LAYOUT)) or layout.content[:2] not in (b"\x03\x01", b"\x04\x01"):
        raise OtherFormatError
    file.put(layout.address + 2, struct.pack("<Q", offset))
    if header.has_checksums:
        start, size = layout.block
        file.put(start, _with_checksum(bytes(file.at(start, size - 4))))


def indexes_links(file: Overlay, address: int) -> bool:
    """Whether a header is that of a group in a later format."""
    return _Header(file, address).find(_LINK_INFO) is not None


def indexes_attributes(file: Overlay, address: int) -> bool:
    """Whether an object has so many attributes that they lie outside its header, and so outside a shadow."""
    info = _Header(file, address).find(_ATTRIBUTE_INFO)
    return info is not None and _address(info.content, 2 + 2 * (info.content[1] & 1)) != UNDEFINED


def shadow(file: Overlay, groups: Mapping[int, Sequence[Link]]) -> tuple[bytes, bytes]:
    """The shadow of a changed file, which belongs at its end, and the superblock that switches to it.

    `groups` has the addresses of the changed groups and of those above them, with the links of those in later formats.
    """
    superblock = Superblock(file)
    copier = _Copier(file, groups, *superblock.halves)
    try:
        root = copier.group(superblock.root)
    except struct.error:  # more or longer links than a header holds
        raise OtherFormatError from None
    content = copier.finish()
    return content, superblock.switched(root, file.size + len(content))


class _Copier:
    """Copies some groups, from the root down, and points the copies to one another."""

    def __init__(self, file: Overlay, groups: Mapping[int, Sequence[Link]], leaf_half: int, node_half: int) -> None:
        self._file, self._groups, self._end = file, groups, file.size
        self._leaf_bytes, self._node_bytes = 8 + 2 * leaf_half * _ENTRY_BYTES, 32 + 32 * node_half
        self._moved: dict[int, int] = {}
        self._blocks: list[bytearray] = []
        self._nodes: list[bytearray] = []

    def finish(self) -> bytes:
        for node in self._nodes:
            for at in 8, 16:  # its neighbours
                struct.pack_into("<Q", node, at, self._moved.get(sibling := _address(node, at), sibling))
        return b"".join(self._blocks)

    def group(self, address: int) -> int:
        """Returns the address of the copy."""
        header = _Header(self._file, address)
        if table := header.find(_SYMBOL_TABLE):
            node, heap = struct.unpack_from("<QQ", table.content)
            table.content = struct.pack("<QQ", self._node(node), self._heap(heap))
        elif info := header.find(_LINK_INFO):
            info.content = info.content[: 2 + 8 * (info.content[1] & 1)].ljust(len(info.content), b"\xff")  # no indexes
            header.messages = [message for message in header.messages if message.kind != _LINK]
            header.messages += (_Message(_LINK, b"", self._link(link)) for link in self._groups[address])
        self._place(address, bytearray(header.in_one_block()))
        return self._moved[address]

    def _link(self, link: Link) -> bytes:
        if isinstance(target := link.target, int):
            target = struct.pack("<Q", self.group(target) if target in self._groups else target)
        else:
            target = struct.pack("<H", len(target)) + target
        order = b"" if link.order is None else struct.pack("<q", link.order)
        # Version 1, and flags for two bytes of length, the kind, the character set and perhaps the order.
        start = bytes([1, 0x19 | 4 * bool(order), link.kind])
        return start + order + struct.pack("<BH", link.character_set, len(link.name)) + link.name + target

    def _place(self, address: int, block: bytearray) -> bytearray:
        self._moved[address], self._end = self._end, self._end + len(block)
        self._blocks.append(block)
        return block

    def _copy(self, address: int, size: int) -> bytearray:
        return self._place(address, self._file.at(address, size))

    def _heap(self, address: int) -> int:
        block = self._copy(address, 32)
        self._copy(names := _address(block, 24), _address(block, 8))
        struct.pack_into("<Q", block, 24, self._moved[names])
        return self._moved[address]

    def _node(self, address: int) -> int:
        """Copies a B-tree. Of its inner nodes, one for some 60 members, all move, since neighbours point to them."""
        self._nodes.append(block := self._copy(address, self._node_bytes))
        level, children = struct.unpack_from("<BH", block, 5)
        for at in range(32, 32 + 16 * children, 16):
            struct.pack_into("<Q", block, at, (self._node if level else self._leaf)(_address(block, at)))
        return self._moved[address]

    def _leaf(self, address: int) -> int:
        if address not in self._file.visited:
            return address
        block = self._copy(address, self._leaf_bytes)
        for at in range(16, 16 + _ENTRY_BYTES * struct.unpack_from("<H", block, 6)[0], _ENTRY_BYTES):
            if (member := _address(block, at)) in self._groups:
                # The rest of an entry only caches addresses from the header.
                struct.pack_into("<Q24x", block, at, self.group(member))
        return self._moved[address]


def _address(block: bytes | bytearray, at: int) -> int:
    return int.from_bytes(block[at : at + 8], "little")


def _with_checksum(block: bytes) -> bytes:
    """Appends Jenkins's hash lookup3, as the format prescribes."""
    mask = 2**32 - 1
    a = b = c = (0xDEADBEEF + len(block)) & mask
    *triples, (x, y, z) = struct.iter_unpack("<3I", block + bytes(-len(block) % 12))
    for i, j, k in triples:
        a, b, c = a + i, b + j, (c + k) & mask
        for turn in 4, 6, 8, 16, 19, 4:
            a, b, c = b, c + b, ((a - c) ^ (c << turn | c >> 32 - turn)) & mask
    a, b, c = a + x, (b + y) & mask, c + z
    for turn in 14, 11, 25, 16, 4, 14, 24:
        a, b, c = b, ((c ^ b) - (b << turn | b >> 32 - turn)) & mask, a
    return block + struct.pack("<I", b)
