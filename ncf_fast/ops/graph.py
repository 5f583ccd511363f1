"""Replay a step from a CUDA graph, so that small batches are not bound by launches."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_STEPS = 3  # real steps, in which kernels compile and pass their first-use checks


class Graphed:
    """Calls `step(*inputs)`: always the same function, which never waits for the host.

    The graph is captured for the shapes of the first call. Others, such as an epoch's last batch,
    run plainly, and so does everything if capture fails.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.inputs: list[Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[..., None], *inputs: Tensor) -> None:
        self.inputs = self.inputs or [tensor.clone() for tensor in inputs]
        if any(new.shape != held.shape for new, held in zip(inputs, self.inputs, strict=True)):
            return step(*inputs)
        if self.calls == WARM_UP_STEPS:
            self.graph = self._capture(step)
        self.calls += 1
        if self.graph is None:
            return step(*inputs)
        for new, held in zip(inputs, self.inputs, strict=True):
            held.copy_(new)
        return self.graph.replay()

    def _capture(self, step: Callable[..., None]) -> torch.cuda.CUDAGraph | None:
        device = self.inputs[0].device
        try:
            # The outer stream context puts the current stream back even when capture fails.
            with torch.cuda.stream(stream := torch.cuda.Stream(device)):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    step(*self.inputs)  # recorded, not run
        except RuntimeError as error:
            message = f"CUDA graph capture failed, so steps run ungraphed and slower: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None
        return graph
