import os
from pathlib import Path

import pytest
import torch

# Triton reads this on import. Without a GPU, its interpreter is the only way to run the kernels.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def data_dir():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("NCF_FAST_DATA", default))
    if not folder.is_dir():
        pytest.skip("real data sets are absent: set NCF_FAST_DATA to their folder")
    return folder
