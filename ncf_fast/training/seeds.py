"""Independent streams of randomness, all derived from one `random_state`."""

import numpy as np

# Purposes. An epoch's purpose starts with its number, so these lie far above any epoch.
INITIAL_HEAD = 1 << 32
HOLD_OUT = 1 << 33
INITIAL_ROWS = 1 << 34
TOWER = 1 << 35


def seed_for(random_state: int, *purpose: int) -> int:
    return int(np.random.SeedSequence([random_state, *purpose]).generate_state(1)[0])
