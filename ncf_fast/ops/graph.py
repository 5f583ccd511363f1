"""Replay a step from a CUDA graph, so that small batches are not bound by launches."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from . import backends

GRAPHED_DEVICES = {"cuda"}
WARM_UP_STEPS = 3  # real steps, in which kernels compile and pass their first-use checks
CAPTURE_FAILED = threading.Event()  # once set, this process makes no more graphs
_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time in a process


class Graphed:
    """Calls `step(*inputs)`: always the same function, which never waits for the host.

    The graph is captured for the shapes of the first call. Others, such as an epoch's last batch,
    run plainly. Inputs are copied into the graph's own buffers, or into the caller's `buffers`.
    A replay returns the same tensors each time.
    """

    def __init__(self, *buffers: Tensor) -> None:
        self.calls = 0
        self.inputs = list(buffers)
        self.result: Any = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_deterministic = False

    def __call__(self, step: Callable[..., Any], *inputs: Tensor) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return step(*inputs)  # into the caller's own graph
        try:
            return self._run(step, inputs)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"{inputs[0].device} has no room for a training step; free some of its memory, or "
                f"use smaller batches or fewer negatives. {error}"
            ) from error

    def _run(self, step: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        if is_deterministic != self.is_deterministic:  # that mode has kernels of its own
            self.calls, self.graph, self.is_deterministic = 0, None, is_deterministic
        if not self.inputs:
            with torch.inference_mode(False):  # or they could be refilled only in that mode
                self.inputs = [tensor.clone() for tensor in inputs]
        if any(new.shape != held.shape for new, held in zip(inputs, self.inputs, strict=True)):
            return step(*inputs)
        if self.graph is None:
            if self.calls < WARM_UP_STEPS or CAPTURE_FAILED.is_set():
                result = step(*inputs)
                self.calls += 1
                return result
            self.graph, self.result = _captured(step, self.inputs)
        # A replay runs none of the launchers, which would look for this.
        backends.raise_flagged_index_error(inputs[0].device)
        for new, held in zip(inputs, self.inputs, strict=True):
            if new is not held:
                held.copy_(new)
        self.graph.replay()
        return self.result


def _captured(step: Callable[..., Any], inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, Any]:
    device = inputs[0].device
    # This stream context puts the current stream back even when capture fails.
    with _CAPTURE_LOCK, torch.cuda.stream(stream := torch.cuda.Stream(device)):
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = step(*inputs)  # recorded, not run
        except RuntimeError as error:
            CAPTURE_FAILED.set()
            _leave_capture_mode(device, pool, stream)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise RuntimeError(
                "a training step could not be captured in a CUDA graph, as happens if another "
                "thread waits for the whole device meanwhile. The step was not taken. Call again: "
                f"this process now steps without graphs, which is slower. {error}"
            ) from error
    return graph, result


def _leave_capture_mode(device: torch.device, pool: tuple[int, int], stream: Any) -> None:
    """Before 2.13, torch's allocator and generator stay in that mode after a broken capture."""
    with suppress(RuntimeError):  # which says that torch has seen to it
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    # Only a capture that ends well frees the generator.
    with suppress(RuntimeError):
        scratch = torch.empty(1, device=device)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
            scratch.zero_()
