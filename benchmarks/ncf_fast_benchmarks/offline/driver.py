"""A stand-in for Triton's CUDA driver: launches compile for a chosen GPU, and go to a callback.

It leans on Triton's private interfaces, which is why it is not part of the library.
"""

import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from torch import Tensor

from ..measure import fresh_process
from .ptx.execution import execute
from .ptx.memory import GlobalMemory
from .ptx.parsing import Kernel, parse
from .ptx.threads import Observer

# The most shared memory that one program may opt in to.
SHARED_LIMITS = {"sm_80": 163 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}
SCALARS = {"fp32": "f4", "fp64": "f8", "i32": "i4", "i64": "i8", "u64": "u8", "u1": "u1"}


@dataclass(eq=False)
class Binary:
    """One variant of a kernel, as the compiler left it."""

    name: str
    source: str  # the PTX
    cubin: Path
    warps: int
    shared_bytes: int

    @cached_property
    def kernel(self) -> Kernel:
        return parse(self.source)

    def inspect(self, tool: str, *flags: str) -> str:
        """Run cuobjdump or nvdisasm, which Triton ships."""
        path = getattr(import_module("triton").knobs.nvidia, tool).path
        command = [path, *flags, self.cubin]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @cached_property
    def usage(self) -> tuple[int, int]:
        """A thread's registers, and its bytes of stack, which is where registers spill."""
        report = self.inspect("cuobjdump", "--dump-resource-usage")
        registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", report)[0]
        return int(registers), int(stack)


class Launch(NamedTuple):
    binary: Binary
    grid: tuple[int, int, int]
    arguments: list[np.ndarray]  # each PTX parameter
    tensors: list[Tensor]

    @property
    def programs(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    def execute(self, memory: GlobalMemory, observer: Observer, programs: Any) -> None:
        kernel, shared = self.binary.kernel, self.binary.shared_bytes
        execute(kernel, self.grid, shared, self.arguments, memory, observer, programs)


def parameters(kinds: Iterable[Any], values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Flatten tuples, and leave out what Triton made a constant, such as None."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from parameters(kind, value)
        elif kind != "constexpr":
            yield kind, value


class OfflineDriver:
    def __init__(self, target: str, on_launch: Callable[[Launch], None]) -> None:
        self.target = target
        self.on_launch = on_launch
        self.triton = import_module("triton")
        self.utils = self

    def get_current_device(self) -> str:
        return self.target  # Triton keeps compiled kernels by device

    def get_current_target(self) -> Any:
        capability = int(self.target.removeprefix("sm_"))
        return self.triton.backends.compiler.GPUTarget("cuda", capability, 32)

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": SHARED_LIMITS[device]}

    def load_binary(self, name: str, *_: Any) -> tuple[Any, ...]:
        return name, name, 0, 0, 1024

    def unload_module(self, module: Any) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        files = self.triton.runtime.cache.get_cache_manager(metadata.hash)
        text = Path(files.get_file(f"{metadata.name}.ptx")).read_text()
        cubin = Path(files.get_file(f"{metadata.name}.cubin"))
        binary = Binary(metadata.name, text, cubin, metadata.num_warps, metadata.shared)

        def launch(x: int, y: int, z: int, *rest: Any) -> None:
            if max(y, z) > 65535:
                raise ValueError(f"{binary.name}: CUDA refuses a grid of {x, y, z}")
            kinds = source.signature.values()
            given = list(parameters(kinds, rest[-len(kinds) :]))
            words = [
                np.array([value.data_ptr()] if kind[0] == "*" else [value], SCALARS.get(kind, "u8"))
                for kind, value in given
            ]
            words += [np.zeros(1, "u8")] * 2  # Triton's own scratch pointers, which go unused
            tensors = [value for kind, value in given if kind[0] == "*"]
            # A compiled kernel outlives the driver that loaded it.
            self.triton.runtime.driver.active.on_launch(Launch(binary, (x, y, z), words, tensors))

        return launch


@contextmanager
def compiling_process() -> Iterator[ProcessPoolExecutor]:
    """Triton decides at import whether it compiles. With no GPU in sight, no tuning counts."""
    variables = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    with patch.dict(os.environ, variables), fresh_process() as process:
        yield process


@contextmanager
def offline(target: str, on_launch: Callable[[Launch], None]) -> Iterator[None]:
    """Let the Triton back end take CPU tensors, and hand each launch to `on_launch`."""
    if target not in SHARED_LIMITS:
        raise ValueError(f"a target is one of {', '.join(SHARED_LIMITS)}, not {target!r}")
    gpu, driver = import_module("ncf_fast_kernels.gpu"), OfflineDriver(target, on_launch)
    with (
        patch.object(driver.triton.runtime.driver, "_active", driver),
        patch.object(gpu, "unsupported_device", lambda device: None),
    ):
        yield
