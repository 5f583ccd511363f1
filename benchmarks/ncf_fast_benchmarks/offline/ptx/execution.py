"""Steps the lanes through a kernel's instructions, and through its branches."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from . import arithmetic, movement, tensor_cores  # noqa: F401 (they register their handlers)
from .memory import AccessError, GlobalMemory
from .parsing import Kernel
from .threads import HANDLERS, Handler, Observer, Threads

LANES = 1 << 14  # run at once: enough to hide Python's overhead, and few enough to stay in cache


@cache
def handlers_of(kernel: Kernel) -> list[Handler]:
    """Look every instruction up beforehand, so that one in a branch not taken is refused too."""
    handlers = []
    for instruction in kernel.code:
        handler, modifiers = HANDLERS.get(instruction.opcode, (None, set()))
        if handler is None or not modifiers.issuperset(instruction.modifiers):
            raise instruction.unknown()
        handlers.append(handler)
    return handlers


def run(kernel: Kernel, threads: Threads) -> None:
    """Where lanes part, those furthest behind go first, which brings them together again."""
    code, handlers = kernel.code, handlers_of(kernel)
    waiting: dict[int, np.ndarray] = {}  # the lanes that will go on from each place
    place, active = 0, None
    while place < len(code):
        instruction = code[place]
        threads.observer.instruction(instruction, active)
        mask = active
        if instruction.guard is not None:
            guard = threads.read_lanes(instruction.guard, "pred")
            mask = guard if active is None else guard & active
        is_run = mask is active or mask is None or mask.any()
        if is_run:
            threads.mask = mask
            try:
                handlers[place](threads, instruction)
            except AccessError as error:
                raise AccessError(f"{kernel.name}: {error}, at {instruction.source}") from None
        for name in instruction.last_uses:
            threads.registers.pop(name, None)

        place += 1
        if is_run and instruction.opcode in ("bra", "ret"):
            target = kernel.labels[instruction.operands[0]] if instruction.operands else len(code)
            here = np.ones(threads.count, bool) if active is None else active
            jumping = here if mask is None else mask
            for goal, lanes in ((target, jumping), (place, here & ~jumping)):
                if lanes.any():
                    waiting[goal] = waiting.get(goal, False) | lanes
        elif place in waiting:
            waiting[place] = waiting[place] | active
        else:
            continue
        place = min(waiting)
        active = waiting.pop(place)
        if not waiting:
            active = None


def execute(
    kernel: Kernel,
    grid: tuple[int, int, int],
    shared_bytes: int,
    arguments: Sequence[np.ndarray],
    memory: GlobalMemory,
    observer: Observer,
    programs: np.ndarray,
) -> None:
    """Run the programs with these numbers, many at once. In a number, the grid's x runs fastest."""
    parameters = dict(zip(kernel.parameters, arguments, strict=True))
    places = np.stack(np.unravel_index(programs, grid, order="F"), 1)
    together = max(1, LANES // kernel.threads)
    with np.errstate(all="ignore"):  # idle lanes compute too, from whatever they hold
        for first in range(0, len(places), together):
            some = places[first : first + together]
            threads = Threads(
                some, grid, kernel.threads, shared_bytes, parameters, memory, observer
            )
            run(kernel, threads)
