import numpy as np
import pytest
from operations import assert_matches_finite_differences, gradient_of, operands, scalar

import rl_toolkit as rl
from rl_toolkit import nn

LAYERS = [
    ("Linear", (5, 3), (2, 4, 5)),
    ("LayerNorm", ((4, 5),), (2, 4, 5)),
    ("BatchNorm1d", (4,), (3, 4)),
    ("BatchNorm2d", (2,), (3, 2, 4, 5)),
    ("Conv1d", (2, 3, 3, 2, 1), (2, 2, 7)),
    ("GRUCell", (5, 3), (2, 5)),
    ("Conv2d", (2, 3, 3, 2, 1), (2, 2, 6, 5)),
    ("MaxPool2d", (3, 2, 1), (2, 2, 6, 5)),
    ("AvgPool2d", (3, 2, 1), (2, 2, 6, 5)),
    *(
        (name, (), (3, 2, 4))
        for name in ("ELU", "LeakyReLU", "SiLU", "Softplus", "Sigmoid", "Flatten")
    ),
]


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS)
def test_layers_have_right_second_derivatives(name, arguments, shape):
    layer = getattr(nn, name)(*arguments).to(dtype="float64")
    first = scalar(lambda x: layer(x).sin())
    assert_matches_finite_differences(scalar(gradient_of(first)), operands([shape]))


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS)
def test_layers_agree_with_pytorch(name, arguments, shape):
    torch = pytest.importorskip("torch")
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    ours.load_state_dict(
        {k: v.numpy() for k, v in theirs.state_dict().items() if k != "num_batches_tracked"}
    )
    x = operands([shape], "float32")[0]
    for mode in True, False:
        np.testing.assert_allclose(
            ours.train(mode)(x), theirs.train(mode)(torch.tensor(x)).detach(), atol=1e-5
        )


def test_batch_norm_keeps_running_statistics():
    layer = nn.BatchNorm1d(1, momentum=0.5)
    np.testing.assert_allclose(layer(np.array([[1], [3]], "float32")), [[-1], [1]], rtol=1e-4)
    assert (layer.running_mean.item(), layer.running_var.item()) == (1, 1.5)


def test_embedding_and_dropout():
    table = nn.Embedding(3, 2)
    assert table([0, 0, 2]).sum().backward()[table.weight][:, 0].tolist() == [2, 0, 1]
    with pytest.raises(IndexError):
        table([-1])
    kept = nn.Dropout(0.25)(np.ones(20_000, "float32")).numpy()
    assert (kept == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert kept.mean() == pytest.approx(1, abs=0.02)


def test_noisy_layers_are_alike_for_one_input_and_many():
    layer, x = nn.NoisyLinear(3, 2), np.ones((2, 3), "float32")
    np.testing.assert_allclose(layer.clone()(x)[0], layer.clone()(x[:1])[0], rtol=1e-5)
    assert layer(x).tolist() != layer(x).tolist()
    assert layer.eval()(x).tolist() == layer.mean(x).tolist()


@pytest.mark.parametrize(
    "damage", [{"bias": np.ones(3)}, {"extra": np.ones(2)}, {"bias": np.array(["a", "b"])}]
)
def test_a_failed_load_changes_nothing(damage):
    model = nn.Linear(2, 2)
    before = model.weight.tolist()
    with pytest.raises(rl.InputError, match=next(iter(damage))):
        model.load_state_dict(nn.Linear(2, 2).state_dict() | damage)
    assert model.weight.tolist() == before


def test_repr_paths_and_seeding():
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU())
    assert (
        repr(model) == "Sequential(\n  (0): Linear(in_features=4, out_features=2)\n  (1): ReLU()\n)"
    )
    rl.manual_seed(0)
    assert nn.Linear(4, 2).weight.tolist() == model.state_dict()["0.weight"].tolist()


def test_initialisers():
    q = nn.init.orthogonal((3, 7))
    np.testing.assert_allclose(q @ q.T, np.eye(3), atol=1e-6)
    for name, variance in {"kaiming": 2 / 200, "xavier": 2 / 300}.items():
        for form in "normal", "uniform":
            assert getattr(nn.init, f"{name}_{form}")((100, 200)).var() == pytest.approx(
                variance, rel=0.05
            )


@pytest.mark.parametrize(
    ("loss", "value"), [(nn.mse_loss, 9.25 / 3), (nn.l1_loss, 3.5 / 3), (nn.huber_loss, 2.625 / 3)]
)
def test_losses_never_broadcast(loss, value):
    prediction = rl.tensor([0.0, 0.5, 3.0])
    assert loss(prediction, np.zeros(3)).item() == pytest.approx(value)
    with pytest.raises(ValueError, match=r"\(3,\).*\(3, 1\)"):
        loss(prediction, np.zeros((3, 1)))


def test_cross_entropy():
    logits = rl.tensor(np.log([[0.25, 0.75]]))
    assert nn.cross_entropy(logits, [0]).item() == pytest.approx(np.log(4))
    assert nn.cross_entropy(logits, [[1.0, 0.0]]).item() == pytest.approx(np.log(4))


def test_modules_lists_each_once():
    shared = nn.Linear(2, 2)
    model = nn.Sequential(shared, inner := nn.Sequential(shared))
    assert model.modules() == [model, shared, inner]
