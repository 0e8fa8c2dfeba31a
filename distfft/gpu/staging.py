"""Brings one call's arrays and tables to where kernels can use them: on the brick's device, and aligned."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from distfft.gpu.arrays import DeviceArray, layout_of
from distfft.gpu.backend import GpuBackend
from distfft.gpu.device import Device
from distfft.gpu.ordering import CallersOrder
from distfft.runtime.memory import span_of, twin
from distfft.runtime.aliasing import is_cpp, outputs_of, protect_tables
from distfft.runtime.backend import Binding
from distfft.runtime.executor import Action, Bindings


class Staging:
    """Replaces entries of `bindings`. Device arrays that are in order stay as they are."""

    def __init__(self, backend: GpuBackend, devices: Mapping[int, Device], bindings: Bindings, inverse: bool) -> None:
        self._backend = backend
        order = CallersOrder((array.storage for array in _device_arrays(bindings)), devices.values())
        order.begin()
        # What remains to be done after the last pass.
        self.closing: list[Action] = []
        self._tables: dict[tuple[Any, ...], tuple[Any, DeviceArray]] = {}
        for brick, binding in bindings.items():
            device, array = devices[brick.worker], binding.array
            if array is not None and not (isinstance(array, DeviceArray) and (array.aligned or is_cpp(binding))):
                is_output = brick.is_output(inverse)
                if is_cpp(binding):
                    usable = self._twin(array, device, is_output)
                else:
                    usable = self._stand_in(array, device) if is_output else self._brought(array, device)
                bindings[brick] = Binding(usable, binding.expression)
            if binding.expression:
                binding.expression.tables = [self._table(table, device) for table in binding.expression.tables]
        protect_tables(bindings, outputs_of(bindings, inverse))
        self.closing.append(Action(None, order.end))

    def _table(self, table: Any, device: Device) -> DeviceArray:
        """Each goes to a device once, however many bricks read it. Keeping the original keeps its address unique."""
        key = device, layout_of(table).ctypes.data, table.shape, table.strides, table.dtype
        if key not in self._tables:
            self._tables[key] = table, self._brought(table, device)
        return self._tables[key][1]

    def _brought(self, array: Any, device: Device) -> DeviceArray:
        if isinstance(array, DeviceArray) and array.device == device.number:
            return array if array.aligned else array.compacted()
        return self._backend.uploaded(np.asarray(array), device.number)

    def _twin(self, host: Any, device: Device, is_output: bool) -> DeviceArray:
        """For a C++ callback, which may know the strides and read what it is about to overwrite."""
        span = self._backend.uploaded(span_of(host), device.number)
        if is_output:
            landing = np.empty(span.size, np.uint8)
            self.closing += [
                Action("copies", span.downloader(landing)),
                Action("copies", partial(np.copyto, host, twin(host, landing))),
            ]
        return twin(host, span)

    def _stand_in(self, output: Any, device: Device) -> DeviceArray:
        if isinstance(output, DeviceArray):
            written = output.empty_like()
            self.closing.append(Action("copies", output.copier(written)))
        else:
            written = self._backend.empty_like(output, device.number)
            self.closing.append(Action("copies", written.downloader(output)))
        return written


def _device_arrays(bindings: Bindings) -> Iterator[DeviceArray]:
    for binding in bindings.values():
        for array in binding.array, *(binding.expression.tables if binding.expression else ()):
            if isinstance(array, DeviceArray):
                yield array
