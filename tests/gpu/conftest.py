from importlib.util import find_spec

# Importing Triton here would be too early: the root's conftest has yet to choose its mode.
collect_ignore_glob = [] if find_spec("triton") else ["*"]
