import pytest
import torch


@pytest.fixture(params=["reference", "numba", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def build(backend, device):
    """Makes an NCF of 23 users and 31 items, with weights large enough to tell errors apart."""
    from ncf_fast.nn import NCF
    from oracle import Oracle

    def build(model="neumf", *, seed=0, **options):
        options = {"factors": 5, "mlp_dim": 3, "hidden": (6, 4), "backend": backend, **options}
        module = NCF(23, 31, model, device=device, **options)
        oracle = Oracle(module.head.architecture, seed=seed)
        state = {f"head.{name}": value for name, value in oracle.state_dict().items()}
        for side in ("user", "item"):
            parts = [state.pop(f"head.{side}_{part}.weight") for part in ("mlp", "gmf")]
            state[f"{side}_embedding.weight"] = torch.cat(parts, 1)
        module.load_state_dict(state)
        return module, oracle

    return build


@pytest.fixture
def draw(device):
    """Makes users [B] and items [B, C], with repeats of both."""

    def draw(rows=9, columns=3):
        users, items = torch.randint(23, (rows,)), torch.randint(31, (rows, columns))
        users[-1:], items[-1:, -1:] = users[:1].clone(), items[:1, :1].clone()
        return users.to(device), items.to(device)

    return draw


@pytest.fixture
def assert_gradients():
    """Compares a module's accumulated gradients with those of the oracle's loss."""
    from oracle import assert_matches

    def assert_gradients(module, oracle, expected_loss):
        user, item, head = oracle.gradients(expected_loss)
        assert_matches(module.user_embedding.weight.grad.to_dense(), user, "user table")
        assert_matches(module.item_embedding.weight.grad.to_dense(), item, "item table")
        ours = dict(module.head.named_parameters())
        names = {parameter: name for name, parameter in oracle.named_parameters()}
        parameters = list(oracle.head_parameters())
        for parameter, values in zip(
            parameters, head.split([p.numel() for p in parameters]), strict=False
        ):
            assert_matches(ours[names[parameter]].grad.flatten(), values, names[parameter])

    return assert_gradients
