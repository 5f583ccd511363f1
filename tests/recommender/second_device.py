"""Fits and serves on a device that is not the host, and prints what crossed between the two.

That is a GPU where there is one. Elsewhere it is a stand-in whose tensors wrap CPU tensors and,
like CUDA's, cannot be mixed with the host's. Registering it changes torch for good, so this file
runs as a process of its own.
"""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map

from ncf_fast import Features, Interactions, Recommender, evaluate, split
from ncf_fast.fitted.cache import cache_of
from ncf_fast.fitted.record import fitted_of
from ncf_fast_kernels import cpu, reference
from ncf_fast_kernels.contract import Backend

aten = torch.ops.aten
STAND_IN = torch.device("privateuseone", 0)
COPIES = (aten._to_copy.default, aten.copy_.default)
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default)


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=STAND_IN)
        tensor.held = held
        return tensor

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_on_host(operator, args, kwargs or {})


def run_on_host(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    target = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    wrapped = [isinstance(tensor, Wrapped) for tensor in tensors]
    if any(wrapped) and operator not in COPIES:
        may_mix = operator in TAKE_HOST_INDICES and wrapped[0]
        on_host = [t for t in tensors if not isinstance(t, Wrapped) and t.dim()]
        if on_host and not (may_mix and not any(t.is_floating_point() for t in on_host)):
            raise RuntimeError(f"{operator} got tensors on two devices")
        target = kwargs.get("device") or STAND_IN
    plain_args, plain_kwargs = tree_map(lambda x: getattr(x, "held", x), (args, kwargs))
    if "device" in kwargs:
        plain_kwargs["device"] = torch.device("cpu")
    result = operator(*plain_args, **plain_kwargs)
    if target.type != STAND_IN.type:
        return result
    result = tree_map(lambda x: Wrapped(x) if torch.is_tensor(x) else x, result)
    return return_and_correct_aliasing(operator, args, kwargs, result)


class StandIn(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run_on_host(operator, args, kwargs or {})


def as_kernel(function):
    """The CPU's kernels do the stand-in's work, and take only tensors that are on it."""

    def unwrap(value):
        return value.held if torch.is_tensor(value) else value

    def wrap(value):
        if callable(value):
            return as_kernel(value)
        return Wrapped(value) if torch.is_tensor(value) else value

    def kernel(*args, **kwargs):
        args, kwargs = tree_map(unwrap, (args, kwargs))
        with _disable_current_modes():
            return tree_map(wrap, function(*args, **kwargs))

    return kernel


def register_stand_in():
    registration = torch.utils.backend_registration

    class DeviceModule(registration._DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.float16]

    registration._setup_privateuseone_for_python_backend(backend_module=DeviceModule())
    tensor = torch.tensor  # which copies to a device out of a mode's sight
    torch.tensor = lambda *args, device=None, **kwargs: tensor(*args, **kwargs).to(device)
    cpu.steps.reference = SimpleNamespace(**vars(reference))  # which the CPU builds on
    for name in vars(Backend):  # the back end that a device of an unknown kind gets
        if not name.startswith(("_", "unsupported")):
            setattr(reference, name, as_kernel(getattr(cpu, name)))


class Traffic(TorchDispatchMode):
    """Counts the bytes that cross, and the times that the host waits for a result."""

    def __init__(self):
        super().__init__()
        self.bytes = self.waits = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
        if not all(tensor.is_cpu for tensor in tensors) and not any(t.is_meta for t in tensors):
            self.bytes += sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
            is_number = isinstance(result, int | float)
            self.waits += is_number or (torch.is_tensor(result) and result.is_cpu)
        return result


def generated(users, per_user):
    """Each user picks around a place of their own on a ring of items.

    Every fourth pick comes with a companion, which only the item-to-item term can tell.
    """
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(users), per_user)
    items = (7 * rows + rng.laplace(scale=20, size=len(rows)).astype(int)) % 3000
    items[1::4] = items[::4] ^ 8
    return split(Interactions(rows, items), random_state=0)


def measure(device):
    options = {"factors": 32, "random_state": 0}
    report = {"fits": []}
    for users, per_user in ((3200, 6), (3200, 200), (30_000, 12)):
        train, test = generated(users, per_user)
        with Traffic() as traffic:
            model = Recommender(**options, device=device).fit(train)
        pair_bytes = train.user_rows.nbytes + train.item_rows.nbytes
        report["fits"].append({"moved": traffic.bytes, "pairs": pair_bytes})
    report["phases"] = [record["phase"] for record in model.history_]
    on_cpu = Recommender(**options, device="cpu").fit(train)
    report["recalls"] = [evaluate(each, test, k=20)["recall@20"] for each in (model, on_cpu)]

    report["item_to_item"] = model.settings_["item_to_item"]

    model = Recommender(**options, device=device, item_to_item=0).fit(generated(3200, 6)[0])
    model.recommend(0)
    with Traffic() as traffic:
        model.recommend(1)
    report["waits_of_a_request"] = traffic.waits
    report["ranks_through_a_tower"] = bool(
        cache_of(fitted_of(model).module).model.architecture.hidden
    )

    train, test = generated(400, 8)
    tags = Features(range(3000), np.arange(3000) // 50)
    pairs = train.to_frame()
    train = Interactions(pairs.user, pairs.item, timestamps=np.sin(np.arange(len(pairs))))
    report["timed"] = len(
        Recommender(**options, device=device).fit(train).recommend(0, recent=[5])[0]
    )
    model = Recommender(**options, device=device, epochs=1, recency=1, item_to_item=1, trend=1)
    model.fit(train, validation=test, item_features=tags).partial_fit(test, epochs=1)
    report["after_tags_and_an_update"] = len(model.recommend_from_history([1, 2, 3])[0])
    return report


if __name__ == "__main__":
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        register_stand_in()
    with nullcontext() if has_gpu else StandIn():
        print(json.dumps(measure(torch.device("cuda") if has_gpu else STAND_IN)))
