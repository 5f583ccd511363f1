"""A stand-in for Triton's CUDA driver: launches compile for a chosen GPU, and nothing runs.

It leans on Triton's private interfaces, which is why it is not part of the library.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

# The most shared memory that one block may opt in to.
SHARED_LIMITS = {"sm_80": 163 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}


class Usage(NamedTuple):
    kernel: str
    registers: int
    spill_bytes: int  # of stack, per thread
    shared_bytes: int


class OfflineDriver:
    """Set `target`, call a launcher on CPU tensors, and read what it launched from `launches`."""

    def __init__(self) -> None:
        self.target = "sm_90"
        self.launches: list[Usage] = []
        self.utils = self

    def get_current_device(self) -> str:
        return self.target  # Triton keeps compiled kernels by device

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", int(self.target.removeprefix("sm_")), 32)

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": 1 << 30}  # an excess is reported, not raised

    def load_binary(self, name: str, cubin: bytes, shared: int, device: str) -> tuple[Any, ...]:
        """Triton hands the second value back at every launch, as the function's handle."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.check_output(command, text=True)
        registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", report)[0])
        return name, Usage(name, registers, stack, shared), registers, stack, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda x, y, z, stream, function, *_: self.launches.append(function)
