"""Whatever is changed around a function, it gives the same results with and without jit."""

import functools
import types
import warnings

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import zyxc
from zyxc import Tape, Tensor, nn, optim

PROGRAM = """
def helper(x):
    return x * scale + Tensor(offsets) + sum(config.terms) * table["gain"]

def make_penalty(strength):
    def set_strength(value):
        nonlocal strength
        strength = value
    return lambda: sum(p.square().sum() for p in model.parameters()) * strength, set_strength

penalty, set_strength = make_penalty(0.0)

def step(x, options):
    global calls
    if config.counts:
        calls += 1
        x = x + calls / 8 + generator.random()
    with Tape() as tape:
        loss = model(helper(x) * options.inner.by).square().mean() + penalty()
        optimizer.update(model, tape.gradient(loss, model))
    return loss
"""
numbers = st.sampled_from([0.0, -0.0, 0.25, 0.5, 1, 1.0, True])
seeds = st.integers(0, 3)


class Options:
    def __init__(self):
        self.inner = types.SimpleNamespace(by=1.0)


def layer(seed):
    zyxc.manual_seed(seed)
    return nn.Linear(2, 2)


def model(seed):
    return nn.Sequential(layer(seed), nn.Dropout(0.25), nn.BatchNorm1d(2), layer(seed + 1))


def world(decorate):
    """A module of its own, with its step under `decorate`."""
    module = types.ModuleType("a_world")
    vars(module).update(Tape=Tape, Tensor=Tensor, scale=1.0, calls=0, table={"gain": 1.0})
    vars(module).update(model=model(0), optimizer=optim.SGD(0.01, 0.5), options=Options())
    module.config = types.SimpleNamespace(terms=[], counts=False)
    module.offsets, module.generator = np.zeros(2, np.float32), np.random.default_rng(0)
    exec(PROGRAM, vars(module))
    module.run = decorate(module.step)
    return module


def change(**strategies):
    """A rule that does the same to both worlds."""

    def decorate(action):
        @functools.wraps(action)
        def to_both(self, **values):
            for each in self.worlds:
                action(each, **values)

        return rule(**strategies)(to_both)

    return decorate


class Surroundings(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.worlds = world(lambda function: function), world(zyxc.jit)

    @change(value=numbers)
    def set_a_global(self, value):
        self.scale = value

    @change(value=numbers)
    def set_a_cell(self, value):
        self.set_strength(value)

    @change(value=numbers)
    def set_an_item(self, value):
        self.table["gain"] = value

    @change(value=numbers)
    def set_an_arguments_attribute(self, value):
        self.options.inner.by = value

    @change(value=numbers, at=st.integers(0, 1))
    def write_to_an_array(self, value, at):
        self.offsets[at] = value

    @change(value=numbers)
    def append_a_term(self, value):
        self.config.terms.append(value)

    @change(is_on=st.booleans())
    def switch_side_effects(self, is_on):
        self.config.counts = is_on

    @change(p=st.sampled_from([0.0, 0.25, 0.5]))
    def set_dropout(self, p):
        self.model[1].p = p

    @change(mode=st.booleans(), at=st.sampled_from([None, 1, 2]))
    def set_a_mode(self, mode, at):
        (self.model if at is None else self.model[at]).train(mode)

    @change(is_trained=st.booleans(), is_whole=st.booleans())
    def fix(self, is_trained, is_whole):
        (self.model[0] if is_whole else self.model[0].bias).requires_grad_(is_trained)

    @change(seed=seeds, is_new=st.booleans())
    def put_in_a_layer(self, seed, is_new):
        self.model.append(layer(seed)) if is_new else self.model.__setitem__(0, layer(seed))

    @change(is_assigned=st.booleans())
    def move_a_weight(self, is_assigned):
        if is_assigned:
            self.model[3].weight.assign(self.model[3].weight + 0.125)
        else:
            self.model[3].weight += 0.125

    @change(seed=seeds)
    def rebind_the_model(self, seed):
        self.model = model(seed)

    @change(rate=st.sampled_from([0.01, 0.02]), is_new=st.booleans())
    def set_the_optimizer(self, rate, is_new):
        self.optimizer = optim.SGD(rate, 0.25) if is_new else self.optimizer
        self.optimizer.learning_rate = rate

    @invariant()
    def calls_agree(self):
        x, found = np.arange(8, dtype=np.float32).reshape(4, 2) / 4, []
        for each in self.worlds:
            zyxc.manual_seed(7)
            losses = [each.run(Tensor(x), each.options) for _ in range(2)]
            tensors = *losses, Tensor(each.calls), *each.model.state_dict().values()
            found.append(np.concatenate([tensor.numpy().ravel() for tensor in tensors]))
        np.testing.assert_allclose(*found, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_results_equal_the_plain_functions(backend):
    chosen = settings(max_examples=12, stateful_step_count=15, deadline=None, derandomize=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a function under jit .* traced", zyxc.ZyxcWarning)
        run_state_machine_as_test(Surroundings, settings=chosen)
