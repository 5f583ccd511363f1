"""How many threads and tasks some work is worth, and which rows fall to each."""

import torch

# About 0.3 ms. Handing a thread less costs more than it saves.
LEAST_FLOPS = 15e6
MOST_TASKS = 8  # for each thread


def threads_for(flops: float) -> int:
    worth_using = int(flops / LEAST_FLOPS)
    return min(torch.get_num_threads(), worth_using) if worth_using > 1 else 1


def tasks_for(flops: float) -> int:
    """For work that may be cut anywhere: several for each thread, so that a fast one takes more."""
    threads = threads_for(flops)
    return 1 if threads == 1 else threads * min(MOST_TASKS, int(flops / threads / LEAST_FLOPS))


def share(count: int, task: int, tasks: int) -> slice:
    """The rows, out of `count`, that fall to one of the tasks."""
    return slice(count * task // tasks, count * (task + 1) // tasks)
