import numpy as np
import pytest

from bench import attention
from bench.attention_forms import FORMS, TOLERANCES
from bench.attention_worker import prepare
from bench.contenders import Entry
from bench.race import disagreements
from bench.workloads import TOLERANCE


def first_results(contender, form):
    step, batches, _ = prepare(Entry(contender, f"{form} backward", "8", threads=1, tune=0))
    return np.concatenate(step(batches[1]), axis=None)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_zyxc_and_jax_run_the_same_form(form, monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    results = {each: first_results(each, form) for each in ("zyxc", "jax")}
    assert disagreements(results, TOLERANCES.get(form, TOLERANCE)) == {}


@pytest.mark.slow
def test_the_table_has_the_plans_memory(monkeypatch, capsys):
    options = "causal --tokens 8 --passes forward --peers --tune 0 --rounds 1 --turn 0"
    monkeypatch.setattr("sys.argv", ["attention", *options.split()])
    monkeypatch.setenv("ZYXC_MATH", "strict")  # `main` sets it, and this undoes that.
    with pytest.raises(SystemExit) as stop:
        attention.main()
    assert not stop.value.code
    assert "plan MiB" in capsys.readouterr().out
