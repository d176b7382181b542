import pytest

from bench import planning


@pytest.mark.slow
def test_each_case_has_a_row(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["planning", "ode", "chain", "--scale", "tiny", "--sizes", "2"])
    planning.main()
    rows = [line.split("|")[1:3] for line in capsys.readouterr().out.splitlines() if "|" in line]
    assert [(name.strip(), int(size)) for name, size in rows[2:]] == [("ode", 2), ("chain", 2)]
