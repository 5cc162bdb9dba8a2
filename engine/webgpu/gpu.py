"""One opened device: its limits, its buffers, and the kernels that were compiled for it."""

import threading
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import wgpu
from numpy.typing import NDArray

from layerswarm.engine.devices.heap_sizes import MAX_BUFFER_BYTES
from layerswarm.engine.devices.selection import CardMemoryError
from layerswarm.engine.webgpu.adapters import find_adapter
from layerswarm.engine.webgpu.kernels import Kernel, Shader, render
from layerswarm.engine.webgpu.values import Buffer
from layerswarm.model.formats import round_up

_STAGED_BYTES = 64 << 20  # uploads wait in the host's memory until a submission


class Pipeline(NamedTuple):
    """A compiled kernel."""

    shader: Shader
    layout: Any
    compiled: Any


class Gpu:
    """A wgpu device. Running out of its memory raises `CardMemoryError`. Several backends and threads may share it."""

    def __init__(self, adapter: Any) -> None:
        features = [name for name in ("subgroup", "subgroups") if name in adapter.features][:1]
        self.device = adapter.request_device_sync(required_features=features)  # with all of the adapter's limits
        limits = self.device.limits
        self.has_subgroups = bool(features)
        self.binding_bytes: int = min(
            limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], MAX_BUFFER_BYTES
        )
        self.max_bindings: int = limits["max-storage-buffers-per-shader-stage"]
        self.workgroup_bytes: int = limits["max-compute-workgroup-storage-size"]
        self.nothing = self.allocate(4)  # for what a kernel declares and does not read
        self._pipelines: dict[Kernel, Pipeline] = {}
        self._compiling = threading.Lock()
        self._staged_bytes = 0

    def pipeline(self, kernel: Kernel) -> Pipeline:
        kernel = kernel.having(subgroups=self.has_subgroups)
        with self._compiling:
            if kernel not in self._pipelines:
                self._pipelines[kernel] = self._compile(kernel)
            return self._pipelines[kernel]

    def _compile(self, kernel: Kernel) -> Pipeline:
        shader = render(kernel)
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(shader.bindings.values())
        ]
        layout = self.device.create_bind_group_layout(entries=entries)
        module = self.device.create_shader_module(label=kernel.name, code=shader.code)
        compiled = self.device.create_compute_pipeline(
            label=kernel.name,
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        return Pipeline(shader, layout, compiled)

    def allocate(self, size_bytes: int) -> Buffer:
        """Return a buffer of zeros that a kernel can bind whole."""
        if size_bytes > self.binding_bytes:
            raise ValueError(f"A buffer of {size_bytes:,} bytes is more than this device binds at once.")
        try:
            return self.device.create_buffer(size=round_up(size_bytes, 16), usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUOutOfMemoryError:
            raise CardMemoryError("The device is out of memory.") from None

    def allocate_readable(self, size_bytes: int) -> Buffer:
        return self.device.create_buffer(size=round_up(size_bytes, 16), usage="MAP_READ|COPY_DST")

    def allocate_params(self, packed: bytes) -> Buffer:
        return self.device.create_buffer_with_data(data=packed, usage="UNIFORM")

    def write(self, buffer: Buffer, values: NDArray[Any], at: int = 0) -> None:
        """It happens before all that is submitted later."""
        self.device.queue.write_buffer(buffer, at, values)

    def upload(self, size_bytes: int, slabs: Iterable[NDArray[Any]]) -> Buffer:
        """Return a buffer with the slabs end to end, of which only a few are ever in the host's memory."""
        buffer = self.allocate(size_bytes)
        at = 0
        for slab in slabs:
            self.write(buffer, slab, at)
            at += slab.nbytes
            self._staged_bytes += slab.nbytes
            if self._staged_bytes >= _STAGED_BYTES:
                self.wait()
        return buffer

    def move(self, old: Buffer, new: Buffer) -> None:
        """Copy as much as fits, and free the old buffer before this returns."""
        encoder = self.device.create_command_encoder()
        encoder.copy_buffer_to_buffer(old, 0, new, 0, min(old.size, new.size))
        self.device.queue.submit([encoder.finish()])
        self.wait()
        old.destroy()

    def wait(self) -> None:
        """Return once all that was written or submitted is done."""
        self.device.queue.read_buffer(self.nothing)
        self._staged_bytes = 0


@cache
def _open(adapter: Any) -> Gpu:
    return Gpu(adapter)


def open_gpu(name: str) -> Gpu:
    """A device stays open for as long as the process lives, so a node that moves to other layers compiles nothing."""
    return _open(find_adapter(name))
