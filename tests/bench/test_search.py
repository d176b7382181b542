from bench import search


def test_every_way_of_searching_gets_the_same_trials(tmp_path):
    curves = search.compare(search.Laboratory(tmp_path), "softmax", count=2, repeats=1)
    assert [len(run) for runs in curves.values() for run in runs] == [2, 2, 2]
    assert len({run[0] for runs in curves.values() for run in runs}) == 1
    assert max(max(run) for runs in curves.values() for run in runs) == 1


def test_the_table_has_medians_and_each_repeats_trials_to_the_goal():
    curves = {"zyxc": [[0.5, 0.96, 1.0], [0.5, 0.6], [0.5, 0.7, 0.95]]}
    assert list(search.lines("matmul", curves, [1, 3])) == [
        "| matmul | zyxc | 50% | 95% | 2, >2, 3 |"
    ]
