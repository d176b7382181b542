"""Tapes and gradients raise where their results would be stale or missing."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zyxc
from tests.tapes.training import batches, network, values
from zyxc import Tape, Tensor, nn, optim

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "reference")


def frozen(model, optimizer=None, parameters=None):
    x, y = map(Tensor, batches()[0])
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        if optimizer:
            optimizer.update(parameters or model, tape.gradient(loss, parameters or model))
        return tape.freeze([loss], inputs=[x, y])


class TwoHeads(nn.Module):
    def __init__(self):
        self.body, self.spare, self.head = [nn.Linear(4, 4)], nn.Linear(4, 3), nn.Linear(4, 3)
        self.temperature, self.epoch, self.adapter = 1.0, 0, None
        self.hooks, self.scales, self.gain, self.log = [], [1.0], np.float32(1), []
        self.extras = nn.ModuleDict()

    def forward(self, x):
        for layer in (*self.body, *self.hooks, getattr(self.extras, "last", Tensor.relu)):
            x = layer(x) * self.scales[0] * self.gain
        self.log.append(x.ndim)
        self.hidden = [x.shape]
        return self.head(self.adapter(x) if self.adapter else x) / self.temperature


def sequence():
    return network()[0]


STALE = {
    "a fixed layer": (sequence, lambda m: m[0].requires_grad_(False), r"requires_grad_\(False\)"),
    "a fixed tensor": (sequence, lambda m: m[3].bias.requires_grad_(False), "requires_grad_"),
    "a dtype": (sequence, lambda m: m.to("float64"), "freeze it again"),
    "an item": (sequence, lambda m: m.__setitem__(3, nn.Linear(8, 3)), "Sequential holds other"),
    "one more item": (sequence, lambda m: m.append(nn.Tanh()), "Sequential holds other"),
    "a probability": (sequence, lambda m: setattr(m[2], "p", 0.5), "Dropout.p was 0.25 .* now 0.5"),
    "eval mode": (sequence, nn.Module.eval, r"call model.train\(\)"),
    "one layer's mode": (sequence, lambda m: m[1].eval(), r"call model.train\(\)"),
    "a layer": (TwoHeads, lambda m: setattr(m, "head", nn.Linear(4, 3)), "TwoHeads.head holds"),
    "a new layer": (TwoHeads, lambda m: setattr(m, "adapter", nn.Tanh()), "TwoHeads.adapter"),
    "a list": (TwoHeads, lambda m: m.body.append(nn.Tanh()), "TwoHeads.body"),
    "an empty list": (TwoHeads, lambda m: m.hooks.append(nn.Tanh()), "TwoHeads.hooks"),
    "a list of numbers": (TwoHeads, lambda m: m.scales.insert(0, 2.0), "TwoHeads.scales"),
    "a NumPy number": (TwoHeads, lambda m: setattr(m, "gain", np.float32(2)), "TwoHeads.gain"),
    "a missing item": (TwoHeads, lambda m: m.extras.update({"last": nn.Tanh()}), "ModuleDict"),
    "a weight": (TwoHeads, lambda m: setattr(m.head, "bias", m.head.bias + 1), "Linear.bias"),
    "a number": (TwoHeads, lambda m: setattr(m, "temperature", 2.0), "was 1.0"),
}


@pytest.mark.parametrize("case", STALE)
def test_a_replay_after_the_model_changed_raises_and_changes_nothing(case):
    make, change, message = STALE[case]
    model = make()
    step = frozen(model, optim.Adam())
    step.replay(batches()[0])
    change(model)
    before = values(model.state_dict().values())
    for replay in (step.replay, zyxc.jit(step.replay)):
        with pytest.raises(zyxc.TapeError, match=message):
            replay(batches()[0])
    assert values(model.state_dict().values()) == before


def test_a_replay_inside_jit_is_checked_on_every_call():
    model = sequence()
    replay = zyxc.jit(frozen(model, optim.Adam()).replay)
    replay(batches()[0])
    model[3] = nn.Linear(8, 3)
    with pytest.raises(zyxc.TapeError, match="Sequential holds other"):
        replay(batches()[0])


@pytest.mark.parametrize("change", [lambda m: m.requires_grad_(False), lambda m: m.to("float64")])
def test_a_tape_that_only_got_a_list_of_parameters_goes_stale_too(change):
    model = nn.Linear(4, 3)
    parameters = model.parameters()
    with Tape() as tape:
        optim.SGD().update(parameters, parameters)
        step = tape.freeze([])
    change(model)
    with pytest.raises(zyxc.TapeError, match="freeze"):
        step.replay([])


def test_a_parameter_that_is_trained_again_needs_a_new_tape():
    model = sequence()
    model[0].requires_grad_(False)
    step = frozen(model, optim.Adam())
    model.requires_grad_(True)
    with pytest.raises(zyxc.TapeError, match=r"requires_grad_\(True\)"):
        step.replay(batches()[0])


def test_changes_that_a_tape_did_not_read_or_that_were_undone_leave_it_usable():
    model = TwoHeads()
    step, evaluate = frozen(model, optim.SGD(0)), frozen(model)
    expected = values(step.replay(batches()[0]))
    model.epoch, model.note, model.spare = 5, "new", nn.Linear(4, 3)
    model.eval().requires_grad_(False)(Tensor.ones(2, 4))
    assert values(evaluate.replay(batches()[0])) == expected
    model.requires_grad_(True).load_state_dict(model.state_dict())
    assert values(step.replay(batches()[0])) == expected


def test_a_new_item_of_a_container_matters_only_if_the_tape_went_through_it():
    heads, x = nn.ModuleDict({"a": nn.Tanh()}), Tensor([1.0])
    with Tape(x) as tape:
        step = tape.freeze([heads["a"](x)])
    heads["b"] = nn.ReLU()
    assert values(step.replay([x])) == values([x.tanh()])


def test_tapes_for_two_modes_or_settings_work_side_by_side():
    model, optimizer = network()
    train, evaluate = frozen(model, optimizer), frozen(model.eval())
    model[2].p = 0.5
    with pytest.raises(zyxc.TapeError, match=r"Dropout\.p"):
        train.replay(batches()[0])
    other = frozen(model.train())
    for count, mode in enumerate((False, True), 1):
        model.train(mode)
        train.replay(batches()[0]), other.replay(batches()[0])
        assert values(evaluate.replay(batches()[1])) == values(evaluate.replay(batches()[1]))
        assert model[1].num_batches_tracked.item() == 2 * count


def test_a_value_that_python_read_may_not_change():
    x, scale = Tensor(1.0), Tensor(2.0)
    with Tape(x) as tape:
        step = tape.freeze([x * scale.item()])
    scale.assign(2.0)
    assert step.replay([x])[0].item() == 2
    scale.assign(3.0)
    with pytest.raises(zyxc.TapeError, match="Python read"):
        step.replay([x])


def test_state_that_is_rebound_instead_of_assigned_is_refused():
    model, x = nn.Linear(1, 1), Tensor([1.0])
    with Tape(x) as tape:
        model.bias -= x
        with pytest.raises(zyxc.TapeError, match=r"self\.bias\.assign"):
            tape.freeze([])


@pytest.mark.parametrize(
    ("derive", "output"),
    [
        (lambda x: x / 255, lambda x, s: s * 2),
        (lambda x: x != 0, lambda x, s: x * s),
        (lambda x: (x / 255).realize(), lambda x, s: s * 2),
        (lambda x: Tensor(x.numpy() / 255), lambda x, s: s * 2),
    ],
)
def test_work_on_an_input_before_the_tape_is_refused(derive, output):
    x = Tensor([255.0])
    s = derive(x)
    with Tape() as tape, pytest.raises(zyxc.TapeError, match=r"input 0 \(F32\[1\]\).*on the tape"):
        tape.freeze([output(x, s)], inputs=[x])


def test_a_model_that_was_trained_on_the_example_may_be_frozen_with_an_unused_input():
    model, (x, y) = nn.Linear(4, 3), map(Tensor, batches()[0])
    with Tape() as tape:
        optim.SGD().update(model, tape.gradient(model(x).cross_entropy(y), model))
    with Tape() as tape:
        step = tape.freeze([model(x)], inputs=[x, y])
    np.testing.assert_allclose(step.replay([x * 2, y])[0], model(x * 2), rtol=1e-5)


def elsewhere(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize(
    ("before", "inside"),
    [
        (lambda f: f().sum(), lambda f, loss: loss),
        (lambda f: f().sum().realize(), lambda f, loss: loss),
        (lambda f: f(), lambda f, y: y.square().sum()),
        (lambda f: f().realize(), lambda f, y: y.square().sum()),
        (lambda f: None, lambda f, _: elsewhere(f).sum()),
        (lambda f: None, lambda f, _: elsewhere(lambda: f().sum().realize())),
        (lambda f: None, lambda f, _: elsewhere(f).sum() + f().sum()),
        (lambda f: None, lambda f, _: f().detach().sum()),
    ],
)
def test_a_loss_that_is_not_connected_to_the_model_is_refused(before, inside):
    model = nn.Linear(2, 1, bias=False)

    def forward():
        return model(Tensor.ones(1, 2))

    early = before(forward)
    with Tape(model) as tape, pytest.raises(zyxc.TapeError, match=r"compute|forward pass"):
        tape.gradient(inside(forward, early), model)


def test_a_draw_in_another_thread_repeats_none_of_an_open_tapes():
    def taped():
        with Tape():
            return Tensor.rand(1), Tensor.rand(1)

    with Tape():
        draws = [Tensor.rand(1), elsewhere(lambda: Tensor.rand(1)), *elsewhere(taped)]
        draws += [Tensor.rand(1) for _ in range(4)]
    assert len({draw.item() for draw in (*draws, Tensor.rand(1))}) == 9


def test_the_result_of_max_is_no_pair_after_a_replay_either():
    x = Tensor.ones(2, 3)
    for result in (zyxc.jit(lambda x: x.max(1))(x), *Tape(x).freeze([x.max(1)]).replay([x])):
        assert result.values.tolist() == [1, 1]
        with pytest.raises(zyxc.DTypeError, match="PyTorch's pair"):
            result[1]


def test_zeros_are_given_where_they_are_the_derivative():
    x, y, other = Tensor([1.5]), Tensor([2.5]), Tensor([1.0])
    with Tape() as tape:
        assert values(tape.gradient(other * 2, [x])) == [[0]]
        assert values(tape.gradient((x > y).float(), [x, y])) == [[0], [0]]
        for slope in tape.gradient(x * 2, [x, y]):
            assert values(tape.gradient(slope, [x, y])) == [[0], [0]]


def accumulated(gradients):
    return [sum([g, g]) / 2 for g in optim.clip_grad_value(gradients, 9.0)]


@pytest.mark.parametrize("route", ["eager", "frozen", "two functions"])
@pytest.mark.parametrize("treat", [list, lambda g: optim.clip_grad_norm(g, 1.0), accumulated])
def test_an_optimizer_leaves_a_parameter_that_the_loss_does_not_use(route, treat):
    model, optimizer, (x, y) = TwoHeads(), optim.AdamW(0.1, weight_decay=0.5), batches()[0]
    before = values([model.spare.weight, model.head.weight])

    def gradients():
        with Tape() as tape:
            return treat(tape.gradient(model(Tensor(x)).cross_entropy(Tensor(y)), model))

    for _ in range(2):
        if route == "eager":
            found = gradients()
            optim.grad_norm(found).item()
            optimizer.update(model, found)
        elif route == "frozen":
            with Tape() as tape:
                optimizer.update(model, gradients())
                step = tape.freeze([])
            step.replay([])
        else:
            zyxc.jit(optimizer.update)(model, zyxc.jit(gradients)())
    assert model.spare.weight.tolist() == before[0] and model.head.weight.tolist() != before[1]
    state = optimizer.state_dict()
    assert [state[f"state.{n}.step"].item() for n in range(6)] == [2, 2, 0, 0, 2, 2]


def test_an_unused_gradient_that_is_given_values_counts():
    w, other = Tensor([1.0]), Tensor([1.0])
    with Tape() as tape:
        (gradient,) = tape.gradient(other * 2, [w])
    with Tape() as tape:
        optim.SGD(0.5, weight_decay=1).update([w], [gradient])
        step = tape.freeze([w], inputs=[gradient])
    assert [step.replay([g])[0].item() for g in (gradient, Tensor([1.0]))] == [1, 0]


def test_pytorchs_updates_in_place_are_refused():
    model = TwoHeads()
    model.gain = Tensor([1.0])
    for at, p in enumerate(parameters := model.parameters()):
        with pytest.raises(zyxc.DTypeError, match=r"p\.assign\(p - x\)"):
            p -= 0.1
        with pytest.raises(zyxc.DTypeError, match=r"p\.assign\(p \* x\)"):
            parameters[at] *= 0.5
    for part in (model.head.bias[1:2], Tensor.zeros(8)[2:4], *model.head.weight.chunk(2)):
        with pytest.raises(zyxc.DTypeError, match="index_put"):
            nn.init.constant_(part, 1)


def test_other_augmented_assignments_bind_a_new_tensor():
    model, free = nn.Module(), nn.Parameter([1.0])
    model.gain, model.gains = Tensor([1.0]), [Tensor([1.0])]
    kept = free, model.gain
    rows = model.gain
    rows += Tensor.ones(2, 1)
    free += 1
    model.gain += 1
    model.gains[0] += 1
    assert values([free, *model.parameters(), *kept, rows]) == [[2], [2], [2], [1], [1], [[2], [2]]]


def test_one_tensor_can_be_fixed():
    model = nn.Linear(2, 2).requires_grad_(False)
    model.bias.requires_grad = True
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)).to("float64")):
        assert [name for name, _ in twin.named_parameters()] == ["bias"]
    both, before = [model.weight, model.bias], values([model.weight])
    optim.SGD(1).update(both, both)
    assert values(both) == [*before, [0, 0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.AdamW(p, lr=0.5),
        lambda p: optim.AdamW(lr=0.5),
        lambda p: optim.AdamW(params=p, lr=0.5),
    ],
)
def test_pytorchs_spelling_of_an_optimizer_is_answered_with_zyxcs(make):
    with pytest.raises(zyxc.DTypeError, match=r"AdamW\(learning_rate=0.5\)"):
        make(nn.Linear(1, 1).parameters())
