from importlib import util
from pathlib import Path

import pytest

# Importing Triton here would be too early: the root's conftest has yet to choose its mode.
collect_ignore_glob = [] if util.find_spec("triton") else ["*"]


@pytest.fixture
def planted():
    """Imports the planted kernels afresh, so that they belong to whichever Triton is in place."""

    def load():
        path = Path(__file__).with_name("planted_kernels.py")
        specification = util.spec_from_file_location(path.stem, path)
        module = util.module_from_spec(specification)
        specification.loader.exec_module(module)
        return module

    return load
