"""Arrays in device memory: what `empty`, `scatter` and the transforms return on a GPU."""

from collections.abc import Callable
from functools import lru_cache, partial
from numbers import Integral
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType, complex32, converted
from distfft.geometry.strides import Order, lay_out
from distfft.gpu.device import Device
from distfft.gpu.ends import BASE_ALIGNMENT, Base, End, Piece
from distfft.gpu.kernels.copies import copy_launches
from distfft.gpu.kernels.expressions import Nodes
from distfft.gpu.launching import copier
from distfft.gpu.memory import Pool, Storage, StreamOrder
from distfft.runtime.memory import address_of, aligned_empty

# A smaller upload goes through a private copy, so that the host need not wait for the device.
SMALL_UPLOAD_BYTES = 2**16
# From this size on, values are broadcast on the device rather than on the host.
BROADCAST_BYTES = 2**24
_NOWHERE = 256  # NumPy would replace a null address


class _Layout(np.ndarray[Any, Any]):
    """Lets NumPy do the arithmetic of views and overlaps on device addresses. Its elements are never touched."""

    def __repr__(self) -> str:
        return f"<layout of {self.dtype} {self.shape}>"

    __str__ = __repr__


class Description(NamedTuple):
    """Where an array's elements lie."""

    address: int
    shape: Shape
    dtype: DType
    strides: Shape | None  # in bytes; None for C order
    read_only: bool = False

    def layout(self, owner: object = None) -> NDArray[Any]:
        """Returns a NumPy array at these addresses, which keeps `owner` alive."""
        interface = {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "strides": self.strides}
        interface |= {"data": (self.address or _NOWHERE, self.read_only), "descr": self.dtype.descr}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(_Layout)


def _facts(layout: NDArray[Any]) -> tuple[NDArray[Any], int, bool, tuple[Any, ...]]:
    """Returns the layout, its address, whether kernels can read its elements in one access each, and its signature."""
    address = address_of(layout)
    steps = (stride for stride, extent in zip(layout.strides, layout.shape, strict=True) if extent > 1)
    aligned = not any(start % (layout.itemsize or 1) for start in (address, *steps))
    signature = layout.shape, layout.strides, layout.dtype, layout.flags.writeable, address % BASE_ALIGNMENT
    return layout, address, aligned, signature


@lru_cache(maxsize=256)
def _described(*description: Any) -> tuple[NDArray[Any], int, bool, tuple[Any, ...]]:
    """Making a layout takes longer than a small transform does."""
    return _facts(Description(*description).layout())


_dense = lru_cache(maxsize=256)(partial(lay_out, pad=False))


class DeviceArray:
    """An array in a GPU's memory, as `empty`, `scatter` and the transforms return it.

    It has no arithmetic: hand it to CuPy or PyTorch with `from_dlpack`, or copy it to the host with `np.asarray`.
    Integers and slices give views, and `array[...] = values` fills it from the host or a device.

    Attributes:
        shape: Its extents.
        dtype: The type of its elements.
        strides: In bytes.
        device: The number of its GPU.
        address: That of its first element.
    """

    __slots__ = ("__weakref__", "address", "aligned", "device", "layout", "signature", "storage")
    in_device_memory = True

    def __init__(self, storage: Storage, where: Description | NDArray[Any] | tuple[Any, ...]) -> None:
        """Arrays come from a plan; this is not called directly."""
        facts = _described(*where) if isinstance(where, tuple) else _facts(where)
        self.layout, self.address, self.aligned, signature = facts
        self.storage, self.device = storage, storage.device.number
        self.signature = signature, self.device

    @classmethod
    def empty(cls, device: Device, pool: Pool, shape: Shape, dtype: DType, order: Order) -> "DeviceArray":
        strides, size = _dense(shape, order, dtype.itemsize)
        storage = pool.storage(device, size)
        return cls(storage, (storage.owner.address, shape, dtype, strides))

    shape = property(attrgetter("layout.shape"))
    strides = property(attrgetter("layout.strides"))
    dtype = property(attrgetter("layout.dtype"))
    ndim = property(attrgetter("layout.ndim"))
    size = property(attrgetter("layout.size"))
    itemsize = property(attrgetter("layout.itemsize"))
    nbytes = property(attrgetter("layout.nbytes"))

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype} {self.shape} on device {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceArray cannot be pickled; copy it with .copy(), or to the host with np.asarray")

    def __len__(self) -> int:
        return len(self.layout)

    def __getitem__(self, key: Any) -> "DeviceArray":
        key = key if isinstance(key, tuple) else (key,)
        plain = (type(None), type(...), slice, Integral)
        if not all(isinstance(entry, plain) and not isinstance(entry, bool) for entry in key):
            raise DistFFTError("a DeviceArray takes integers and slices; for more, hand it to CuPy or PyTorch")
        return DeviceArray(self.storage, self.layout[key if ... in key else (*key, ...)])

    def __setitem__(self, key: Any, values: Any) -> None:
        from distfft.gpu.interop import adopt

        view, device = self[key], self.storage.device
        if not view.layout.flags.writeable:
            raise DistFFTError("the array is read-only")
        values = adopt(values, device.runtime, self.storage.pool)
        if isinstance(values, np.ndarray) and type(values) is not np.ndarray and np.ma.is_masked(values):
            raise DistFFTError("the values have masked elements; choose those first, as with .filled(0)")
        self.storage.count_write()
        alike = isinstance(values, DeviceArray) and (values.device, values.dtype, values.shape) == (
            view.device,
            view.dtype,
            view.shape,
        )
        with StreamOrder([view.storage, values.storage] if alike else [view.storage]):
            if alike:
                view.copier(values.compacted() if np.may_share_memory(view.layout, values.layout) else values)()
            else:
                view.upload(converted(values, view.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray reaches the host only as a copy")
        with StreamOrder([self.storage]):
            return np.asarray(self.download(), dtype)

    @property
    def real(self) -> "DeviceArray":
        """A view of the real parts."""
        return DeviceArray(self.storage, self.layout["real"] if self.dtype == complex32 else self.layout.real)

    @property
    def imag(self) -> "DeviceArray":
        """A view of the imaginary parts."""
        if self.dtype != complex32 and self.dtype.kind != "c":
            raise DistFFTError("a real DeviceArray has no imaginary part")
        return DeviceArray(self.storage, self.layout["imag"] if self.dtype == complex32 else self.layout.imag)

    def transpose(self, axes: Order | None = None) -> "DeviceArray":
        """Returns a view with its axes in another order.

        Args:
            axes: The old axis for each new one; by default they are reversed.
        """
        return DeviceArray(self.storage, self.layout.transpose(axes))

    def copy(self) -> "DeviceArray":
        """Returns a copy without gaps, on the same device."""
        with StreamOrder([self.storage]):
            return self.compacted()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.storage.device.runtime.dlpack_type, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        from distfft.gpu.interop import capsule_of

        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("a DeviceArray stays on its device; np.asarray copies it to the host")
        array, device = self.copy() if copy else self, self.storage.device
        # CUDA's 1 is the default stream, and -1 leaves the order to the consumer.
        consumers = set() if stream in (None, -1, 0, 1) else {int(stream or 0)}
        if consumers:
            device.lead(consumers)
        array._mark_exported(followed=consumers <= device.callers_streams())
        where = Description(array.address, array.shape, array.dtype, array.strides, not array.layout.flags.writeable)
        return capsule_of(where.layout(array.storage), *self.__dlpack_device__())

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self.storage.device.finish()
        self._mark_exported(followed=True)
        interface = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides,
            "stream": None,
        }
        return interface | {"data": (self.address if self.size else 0, not self.layout.flags.writeable)}

    def _mark_exported(self, *, followed: bool) -> None:
        if block := self.storage.block:
            block.exported = True
            block.unfollowed |= not followed

    # The rest is for distfft itself. It works in the default stream and takes no notice of the caller's.

    @property
    def is_in_order(self) -> bool:
        """Whether all work on it is in distfft's stream, or in the current one of CuPy or PyTorch."""
        storage = self.storage
        return storage.followed and not storage.streams and not (storage.block and storage.block.unfollowed)

    def end(self, base: Base = Base.SOURCE) -> End:
        """Returns the array as a kernel's source or target, when `base` is its address."""
        return End.of(Piece(Box.whole(self.shape), base, 0, self.strides), self.dtype)

    def reinterpreted(self, address: int, shape: Shape, dtype: DType, strides: Shape) -> "DeviceArray":
        """Returns another array within the same allocation."""
        return DeviceArray(self.storage, (address, shape, dtype, strides, not self.layout.flags.writeable))

    def empty_like(self) -> "DeviceArray":
        return DeviceArray.empty(self.storage.device, self.storage.pool, self.shape, self.dtype, self.end().main.order)

    def compacted(self) -> "DeviceArray":
        copy = self.empty_like()
        copy.copier(self)()
        return copy

    def copier(self, source: "DeviceArray", nodes: Nodes = (), *, adding: bool = False) -> Callable[[], None]:
        """Compiles a copy into this array, from one of the same shape and device that does not overlap it.

        Their types are the same, unless the elements pass through `nodes`.
        """
        reading, writing = source[None], self[None]
        if self.dtype == complex32:
            reading, writing = (DeviceArray(a.storage, a.layout.view(np.uint32)) for a in (reading, writing))
        if not (self.aligned and source.aligned) or reading.dtype.kind == "V":
            reading, writing = (DeviceArray(a.storage, a.layout[..., None].view(np.uint8)) for a in (reading, writing))
        launches = copy_launches(reading.end()._replace(nodes=nodes), writing.end(Base.TARGET), adding=adding)
        run = copier(launches if self.size else (), self.storage.device)
        return lambda: run((0, source.address, self.address))

    def adder(self, source: "DeviceArray") -> Callable[[], None]:
        """Compiles `self += source`, for aligned arrays. Unlike a copy, it keeps in order with the caller's streams."""
        add = self.copier(source, adding=True)

        def run() -> None:
            with StreamOrder([self.storage, source.storage]):
                add()
            self.storage.count_write()

        return run

    def upload(self, values: NDArray[Any]) -> None:
        """Fills the array from the host. The values may be changed as soon as it returns."""
        device, small = self.storage.device, self.nbytes <= SMALL_UPLOAD_BYTES
        if small and self.layout.flags.c_contiguous:
            private = np.empty(self.shape, self.dtype)
            private[...] = values
            device.copy(self.address, address_of(private), private.nbytes, "to device")
            return
        if values.size < self.size and self.nbytes >= BROADCAST_BYTES:
            few = DeviceArray.empty(device, self.storage.pool, values.shape, self.dtype, tuple(range(values.ndim)))
            few.upload(values)
            self.copier(DeviceArray(few.storage, np.broadcast_to(few.layout, self.shape, subok=True)))()
            return
        dense = self if self.end().is_dense else self.empty_like()
        order = self.end().main.order
        host = np.array(np.broadcast_to(values, self.shape).transpose(order), self.dtype, order="C", copy=small or None)
        device.copy(dense.address, host.ctypes.data, self.nbytes, "to device")
        if not small:
            device.finish()
        if dense is not self:
            self.copier(dense)()

    def download(self) -> NDArray[Any]:
        dense = self if self.end().is_dense else self.compacted()
        host = aligned_empty(self.shape, self.dtype, dense.end().main.order)
        dense.downloader(host)()
        return host

    def downloader(self, host: NDArray[Any]) -> Callable[[], None]:
        """Prepares a copy of this array, which must be dense, into `host`."""
        order, device = self.end().main.order, self.storage.device
        landing = host if host.transpose(order).flags.c_contiguous else aligned_empty(self.shape, self.dtype, order)

        def download() -> None:
            device.copy(landing.ctypes.data, self.address, self.nbytes, "to host")
            device.finish()
            if landing is not host:
                host[...] = landing

        return download
