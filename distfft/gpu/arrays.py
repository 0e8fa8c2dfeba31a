"""Arrays in device memory: what `empty`, `scatter` and the transforms return on a GPU."""

from collections.abc import Callable
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType, complex32, converted
from distfft.geometry.strides import Order, lay_out
from distfft.gpu import dlpack
from distfft.gpu.device import Device
from distfft.gpu.dlpack import Description
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.kernels.copies import copy_launches
from distfft.gpu.launching import kernel_runner
from distfft.gpu.memory import Pool
from distfft.gpu.ordering import CallersOrder, Storage
from distfft.runtime.memory import aligned_empty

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


class DeviceArray:
    """Has no arithmetic: hand it to CuPy or PyTorch with `from_dlpack`, or copy it to the host with `np.asarray`."""

    in_device_memory = True

    def __init__(self, storage: Storage, layout: NDArray[Any]) -> None:
        self.storage, self.layout = storage, layout
        self.shape: Shape = layout.shape
        self.strides: Shape = layout.strides
        self.dtype: DType = layout.dtype
        self.ndim, self.size, self.itemsize, self.nbytes = layout.ndim, layout.size, layout.itemsize, layout.nbytes
        self.device, self.address = storage.device.number, int(layout.ctypes.data)

    @classmethod
    def at(cls, storage: Storage, where: Description) -> "DeviceArray":
        interface = {"version": 3, "shape": where.shape, "typestr": where.dtype.str, "strides": where.strides}
        interface |= {"data": (where.address or _NOWHERE, where.read_only), "descr": where.dtype.descr}
        return cls(storage, np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage)).view(_Layout))

    @classmethod
    def empty(cls, device: Device, pool: Pool, shape: Shape, dtype: DType, order: Order) -> "DeviceArray":
        strides, size = lay_out(shape, order, dtype.itemsize, pad=False)
        lease = pool.lease(device, size)
        return cls.at(Storage(device, pool, lease), Description(lease.block.address, shape, dtype, strides))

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
        from distfft.gpu.adopting import adopt

        view, device = self[key], self.storage.device
        if not view.layout.flags.writeable:
            raise DistFFTError("the array is read-only")
        values = adopt(values, device.runtime, self.storage.pool)
        alike = isinstance(values, DeviceArray) and (values.device, values.dtype, values.shape) == (
            view.device,
            view.dtype,
            view.shape,
        )
        with CallersOrder([view.storage, values.storage] if alike else [view.storage]):
            if alike:
                view.copier(values.compacted() if np.may_share_memory(view.layout, values.layout) else values)()
            else:
                view.upload(converted(values, view.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray reaches the host only as a copy")
        with CallersOrder([self.storage]):
            return np.asarray(self.download(), dtype)

    @property
    def real(self) -> "DeviceArray":
        return DeviceArray(self.storage, self.layout["real"] if self.dtype == complex32 else self.layout.real)

    @property
    def imag(self) -> "DeviceArray":
        if self.dtype != complex32 and self.dtype.kind != "c":
            raise DistFFTError("a real DeviceArray has no imaginary part")
        return DeviceArray(self.storage, self.layout["imag"] if self.dtype == complex32 else self.layout.imag)

    def transpose(self, axes: Order | None = None) -> "DeviceArray":
        return DeviceArray(self.storage, self.layout.transpose(axes))

    def copy(self) -> "DeviceArray":
        with CallersOrder([self.storage]):
            return self.compacted()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.storage.device.runtime.dlpack_type, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("a DeviceArray stays on its device; np.asarray copies it to the host")
        array, device = self.copy() if copy else self, self.storage.device
        # CUDA's 1 is the default stream, and -1 leaves the order to the consumer.
        consumers = set() if stream == -1 else {0 if stream in (None, 1) else int(stream or 0)}
        device.lead(consumers)
        array._mark_exported(followed=consumers <= device.callers_streams())
        return dlpack.capsule_of(array.layout, *self.__dlpack_device__())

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

    # The rest is for distfft itself. It works in our own stream and takes no notice of the caller's.

    @property
    def end(self) -> End:
        return End.of(Piece(Box.whole(self.shape), Base.ZERO, self.address, self.strides), self.dtype)

    @property
    def aligned(self) -> bool:
        """Kernels read a complex number in one access."""
        steps = (stride for stride, extent in zip(self.strides, self.shape, strict=True) if extent > 1)
        return not any(start % self.itemsize for start in (self.address, *steps))

    def reinterpreted(self, address: int, shape: Shape, dtype: DType, strides: Shape) -> "DeviceArray":
        """Another array within the same allocation."""
        return DeviceArray.at(self.storage, Description(address, shape, dtype, strides, not self.layout.flags.writeable))

    def empty_like(self) -> "DeviceArray":
        return DeviceArray.empty(self.storage.device, self.storage.pool, self.shape, self.dtype, self.end.main.order)

    def compacted(self) -> "DeviceArray":
        copy = self.empty_like()
        copy.copier(self)()
        return copy

    def copier(self, source: "DeviceArray", *, adding: bool = False) -> Callable[[], None]:
        """Compiles a copy into this array. The two have the same shape, type and device, and do not overlap."""
        reading, writing, device = source[None], self[None], self.storage.device
        if self.dtype == complex32:
            reading, writing = (DeviceArray(a.storage, a.layout.view(np.uint32)) for a in (reading, writing))
        if not (self.aligned and source.aligned) or reading.dtype.kind == "V":
            reading, writing = (DeviceArray(a.storage, a.layout[..., None].view(np.uint8)) for a in (reading, writing))
        return kernel_runner(copy_launches(reading.end, writing.end, adding=adding), device, held=(source, self))

    def upload(self, values: NDArray[Any]) -> None:
        order, device = self.end.main.order, self.storage.device
        if values.size < self.size and self.nbytes >= BROADCAST_BYTES:
            few = DeviceArray.empty(device, self.storage.pool, values.shape, self.dtype, tuple(range(values.ndim)))
            few.upload(values)
            self.copier(DeviceArray(few.storage, np.broadcast_to(few.layout, self.shape, subok=True)))()
            return
        dense = self if self.end.is_dense else self.empty_like()
        small = self.nbytes <= SMALL_UPLOAD_BYTES
        host = np.array(np.broadcast_to(values, self.shape).transpose(order), self.dtype, order="C", copy=small or None)
        device.copy(dense.address, host.ctypes.data, self.nbytes, "to device")
        if not small:
            device.finish()
        if dense is not self:
            self.copier(dense)()

    def download(self) -> NDArray[Any]:
        dense = self if self.end.is_dense else self.compacted()
        host = aligned_empty(self.shape, self.dtype, dense.end.main.order)
        dense.downloader(host)()
        return host

    def downloader(self, host: NDArray[Any]) -> Callable[[], None]:
        """Prepares a copy of this array, which must be dense, into `host`."""
        order, device = self.end.main.order, self.storage.device
        landing = host if host.transpose(order).flags.c_contiguous else aligned_empty(self.shape, self.dtype, order)

        def download() -> None:
            device.copy(landing.ctypes.data, self.address, self.nbytes, "to host")
            device.finish()
            if landing is not host:
                host[...] = landing

        return download


