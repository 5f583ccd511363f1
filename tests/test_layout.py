"""Imports point one way, and modules keep to each other's public names."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = {"errors", "options", "recommender", "nn", "functional", "optim", "convert"}
# A layer may import from itself and from those after it. Names on one line are strangers.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"distributed"},
    {"recommender"},
    {"training"},
    {"fitted"},
    {"convert"},
    {"optim"},
    {"nn"},
    {"functional"},
    {"ops"},
    {"data", "options"},
    {"common", "errors"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}
# The underscores in these belong to NamedTuple and to torch.
FOREIGN = {"_replace", "_asdict", "_fields", "_make", "_indices", "_values", "_foreach_add_"}
FOREIGN |= {"_init_from_local_shards", "_foreach_copy_", "_fused_adam_", "_version"}
FOREIGN |= {"_modules", "_parameters", "_buffers", "_C", "_are_functorch_transforms_active"}
FOREIGN |= {"_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}
FOREIGN |= {"_cuda_endAllocateToPool", "_cuda_releasePool", "_forward_pre_hooks"}


def modules_under(folder):
    return {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts): ast.parse(path.read_text())
        for path in folder.rglob("*.py")
    }


LIBRARY = modules_under(ROOT / "ncf_fast")
MODULES = LIBRARY | modules_under(ROOT / "kernels" / "ncf_fast_kernels")


def imports_of(module):
    """(module, name) of all that it imports from the project, inside functions too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            found = [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found = [(source, alias.name) for alias in node.names]
        else:
            continue
        for source, name in found:
            homes = (f"{source}.{name}", f"{source}.{name}.__init__", source, f"{source}.__init__")
            if home := next((home for home in homes if home in MODULES), None):
                yield home, name


def test_only_public_modules_lie_at_the_top():
    names = {path.stem for path in (ROOT / "ncf_fast").glob("*.py")}
    assert names == PUBLIC_MODULES | {"__init__", "__main__"}


def test_imports_point_one_way():
    wrong = []
    for module in sorted(MODULES.keys() - {"ncf_fast.__init__"}):
        layer = module.split(".")[1]
        for home, name in imports_of(module):
            other = home.split(".")[1]
            if module not in LIBRARY:
                allowed = home not in LIBRARY
            elif home not in LIBRARY:
                allowed = DEPTHS[layer] <= DEPTHS["ops"] or home == "ncf_fast_kernels.traits"
            elif other == "__init__":
                allowed = name == "__version__"
            else:
                allowed = other == layer or DEPTHS[other] > DEPTHS[layer]
            if not allowed:
                wrong.append((module, home))
    assert not wrong


def test_no_modules_import_each_other():
    graph = {
        module: {home for home, name in imports_of(module) if name != "__version__"}
        for module in MODULES
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_checked_calls_reach_a_back_end():
    """`reference` also holds plain formulas and parts of a step, which take no addresses."""
    outsiders = []
    for module in sorted(LIBRARY.keys() - {"ncf_fast.ops.backends"}):
        used = {ast.unparse(x) for x in ast.walk(MODULES[module]) if isinstance(x, ast.Attribute)}
        used |= {f"{home.split('.')[-1]}.{name}" for home, name in imports_of(module)}
        packages = {home.split(".")[1] for home, _ in imports_of(module)}
        if used & {"backends.choose", "backends.load"} or packages & {"cpu", "gpu"}:
            outsiders.append(module)
    assert not outsiders


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("module", sorted(LIBRARY))
def test_no_private_name_is_used_across_modules(module):
    nodes = list(ast.walk(MODULES[module]))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.target.id for node in nodes if _declares(node)}
    used = {node.attr for node in attributes} - own - FOREIGN
    imported = {name for _, name in imports_of(module)}
    assert not list(filter(is_private, used | imported))


def _declares(node):
    return isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
