import copy
import pickle

import numpy as np
import pytest

import zyxc
from tests.tapes.training import counted
from zyxc import DType, Tensor, nn, optim


class Nested(nn.Module):
    def __init__(self):
        self.gain = Tensor([2.0])
        self.first = nn.Linear(2, 2, bias=False)
        self.blocks = [nn.Linear(2, 1), {"extra": (Tensor([1.0]),)}]
        self.tied = nn.Linear(2, 2, bias=False)
        self.tied.weight = self.first.weight
        self.tied.owner = self
        self.ids = Tensor([1, 2])
        self.register_buffer("seen", Tensor([0.0]))
        self.register_buffer("scratch", Tensor([0.0]), persistent=False)

    def __call__(self, x):
        return self.blocks[0](self.tied(self.first(x))) * self.gain


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


def frozen_training(model):
    x = Tensor.ones(3, 2)
    with zyxc.Tape(model) as tape:
        loss = model(x).sum()
        optim.SGD(0.5).update(model, tape.gradient(loss, model))
        return tape.freeze([loss], inputs=[])


def test_tensors_are_found_wherever_they_are_held():
    model = Nested()
    trained = ["gain", "blocks.1.extra.0", "first.weight", "blocks.0.weight", "blocks.0.bias"]
    assert [name for name, _ in model.named_parameters()] == trained
    assert model.get_params()[0] is model.gain
    assert set(model.state_dict()) == {*trained, "tied.weight", "ids", "seen"}
    assert [name for name, _ in model.named_buffers()] == ["ids", "seen", "scratch"]
    assert [name for name, _ in model.named_modules()] == ["", "first", "blocks.0", "tied"]
    assert "(blocks.0): Linear(in_features=2, out_features=1)" in repr(model)


def test_a_module_without_gradients_is_saved_but_not_trained():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    assert [name for name, _ in model.named_parameters()] == ["1.weight", "1.bias"]
    assert len(model.state_dict()) == 4


def test_containers():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1, bias=False)
    chain = nn.Sequential({"first": first, "squash": Tensor.tanh}).append(second)
    assert list(chain.state_dict()) == ["first.weight", "first.bias", "2.weight"]
    assert (chain.first, chain[-1], len(chain)) == (first, second, 3)
    x = Tensor([[0.5]])
    assert chain[:2](x).tolist() == first(x).tanh().tolist()
    chain.first = chain[2] = nn.Identity()
    assert chain.parameters() == []
    assert list(nn.ModuleDict({"train": second}).eval().state_dict()) == ["train.weight"]
    assert list(nn.ModuleList([first, second])[1:].state_dict()) == ["0.weight"]
    with pytest.raises(IndexError, match="outside a Sequential of 3"):
        chain[3]


def test_a_module_set_on_a_container_joins_it():
    chain = nn.Sequential(nn.ReLU())
    chain.head = None
    chain.head = nn.Linear(1, 2)
    chain.add_module("tail", nn.Linear(2, 3, bias=False))
    assert chain(Tensor([1.0])).shape == (3,)
    assert list(chain.state_dict()) == ["head.weight", "head.bias", "tail.weight"]
    assert chain.head is chain[1]


def test_an_array_in_place_of_a_tensor_is_named():
    with pytest.raises(zyxc.DTypeError, match=r"Linear needs a tensor.*wrap data in Tensor"):
        nn.Sequential(nn.Linear(1, 1))(np.ones(1, np.float32))


def test_appending_to_a_slice_replaces_nothing():
    layers = [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.GELU()]
    chain = nn.Sequential(*layers[:3])[1:]
    chain += layers[3:]
    assert list(chain) == layers[1:]


def test_train_and_apply_heed_overrides_and_stop_at_owners():
    class FixedNorm(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model = Nested()
    model.blocks.append(FixedNorm(1))
    assert [module.training for module in model.train().modules()] == [True] * 3 + [False, True]
    visited = []
    model.apply(visited.append)
    assert visited == [*model.children(), model]


def test_batch_norm_loads_weights_without_a_count():
    model = nn.Sequential(nn.BatchNorm1d(1))
    state = {f"0.{name}": [3.0] for name in ("weight", "bias", "running_mean", "running_var")}
    assert model.load_state_dict(state) == ([], [])
    assert values(model) == state | {"0.num_batches_tracked": 0}


def test_snapshots_stay_and_loading_reaches_a_frozen_tape():
    model = nn.Linear(2, 1)
    step = frozen_training(model)
    step.replay()
    unread, read, before = model.state_dict(), model.state_dict(), values(model)
    Tensor.realize_all()
    lazy = model.state_dict()
    losses = [step.replay()[0].item() for _ in range(3)]
    assert values(model) != before
    for snapshot in (unread, read, lazy, lazy):
        assert {name: tensor.tolist() for name, tensor in snapshot.items()} == before
        model.load_state_dict(snapshot)
        assert [step.replay()[0].item() for _ in range(3)] == losses
    model.set_params([[[1, 2]], np.array([3.0])])
    assert step.replay()[0].item() == 18
    model.to("reference")
    assert model.weight.device == "reference"
    assert step.replay()[0].item() == 4.5
    assert model.bias.tolist() == [0]


def test_set_params_can_swap():
    model = nn.LayerNorm(1)
    model.set_params(model.get_params()[::-1])
    assert values(model) == {"weight": [0], "bias": [1]}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"seen": None}, zyxc.FormatError, "missing keys 'seen'"),
        ({"seen": None}, KeyError, "strict=False"),
        ({"other": [1.0]}, zyxc.FormatError, "unexpected keys 'other'"),
        ({"tied.weight": [1.0]}, zyxc.ShapeError, r"tied.weight has shape \(2, 2\).* \(1,\)"),
        ({"ids": [0.5, 1.5]}, zyxc.DTypeError, r"ids is I64\[2\]"),
        ({"seen": "text"}, zyxc.DTypeError, "seen"),
    ],
)
def test_a_failed_load_changes_nothing(change, error, words):
    model = Nested()
    before = values(model)
    state = {name: tensor + 1 for name, tensor in model.state_dict().items()} | change
    with pytest.raises(error, match=words):
        model.load_state_dict({name: value for name, value in state.items() if value is not None})
    assert values(model) == before


def test_loading_part_of_a_model():
    model = nn.Linear(1, 1)
    report = model.load_state_dict({"bias": np.float16([4]), "other": 0}, strict=False)
    assert report == (["weight"], ["other"])
    assert (model.bias.tolist(), model.bias.dtype) == ([4], DType.F32)
    with pytest.raises(zyxc.ShapeError, match="each of the 2 parameters, got 1"):
        model.set_params([model.weight])
    with pytest.raises(zyxc.DTypeError, match="load_weights"):
        model.load_state_dict("model.safetensors")


def test_conversion_keeps_ties_and_integers():
    model = Nested()
    before = values(model)
    assert values(model.to(np.float64)) == before
    assert {tensor.dtype for tensor in model.parameters()} == {DType.F64}
    assert model.tied.weight is model.first.weight
    assert (model.seen.dtype, model.ids.dtype) == (DType.F64, DType.I64)
    assert model.to("half").gain.dtype is DType.F16
    with pytest.raises(zyxc.DTypeError, match="cannot become I32"):
        model.to(DType.I32)


def test_jit_follows_mode_and_conversion():
    model = nn.Sequential(nn.Embedding(1, 64), nn.Dropout(0.5))
    run, ids = zyxc.jit(lambda ids: model(ids)), Tensor([0])
    assert (run(ids).numpy() == 0).any()
    model.eval()
    assert run(ids).tolist() == model[0].weight.tolist()
    model.train()
    assert (run(ids).numpy() == 0).any()
    model.to(DType.F64)
    assert run(ids).dtype is DType.F64


def test_jit_follows_requires_grad():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    count = zyxc.jit(lambda x: x * len(model.parameters()))
    for is_trained, expected in [(True, 4), (False, 2), (True, 4)]:
        model[0].requires_grad_(is_trained)
        assert count(Tensor(1)).item() == expected


def test_jit_traces_once_a_function_that_switches_modes_and_back():
    model = nn.Dropout(0.5).train()

    @counted
    def evaluate(x):
        y = model.eval()(x)
        model.train()
        return y

    assert [evaluate(Tensor(1.0)).item() for _ in range(3)] == [1] * 3
    assert evaluate.traces == 1
    model.eval()
    assert evaluate(Tensor(1.0)).item() == 1
    assert model.training


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("role", ["weight", "pos_weight"])
def test_a_loss_made_under_jit_is_weighted_by_each_call(role):
    loss = zyxc.jit(lambda x, w: nn.BCEWithLogitsLoss(**{role: w * 2})(x, x + 1))
    for weight in (1.0, 2.0, 3.0):
        assert loss(Tensor([0.0]), Tensor([weight])).item() == pytest.approx(2 * weight * np.log(2))


def test_a_model_made_on_the_tape_keeps_what_it_learns():
    with zyxc.Tape() as tape:
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 8.0)
        optim.SGD(1.0).update(model, tape.gradient(model(Tensor([1.0])), model))
        step = tape.freeze([])
    assert model.weight.item() == 8
    step.replay()
    step.replay()
    assert model.weight.item() == 6


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    model = nn.Sequential(Nested())
    twin = duplicate(model)
    assert values(twin) == values(model)
    assert twin[0].tied.weight is twin[0].first.weight
    twin[0].gain.assign(5.0)
    assert model[0].gain.tolist() == [2]


def test_stacked_layers_do_not_share_weights():
    layer = nn.TransformerEncoderLayer(4, 2, 4)
    assert len(nn.TransformerEncoder(layer, 3).parameters()) == 3 * len(layer.parameters())
