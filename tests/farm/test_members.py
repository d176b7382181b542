"""Workers in one process, so that each test decides who does what, and when."""

import concurrent.futures
import dataclasses
import json
import math
import threading

import optuna
import pytest

from tests.farm.server import eventually
from tests.tune.kernels import DOUBLE, Written
from zyxc import BackendError, ZyxcWarning, settings
from zyxc.autotune_db import Device, Kernel, Trial, Verdict
from zyxc.autotune_db.encoding import encoded
from zyxc.backends.devices import backend_for
from zyxc.tune.farm.coordinator import Job, working_with
from zyxc.tune.farm.log import Log, entry
from zyxc.tune.measure import worker_tasks
from zyxc.tune.measure.timing import Comparison
from zyxc.tune.measure.trials import TrialRunner
from zyxc.tune.tunable import code_digest
from zyxc.tune.tuner import Tuner

pytestmark = pytest.mark.xdist_group("farm")

BODIES = [f"{DOUBLE} /* {number} */" for number in range(3)]
KERNEL = Written(*BODIES)


@pytest.fixture
def device():
    return backend_for("c", settings.current())


@pytest.fixture
def tuner_of(device, tmp_path):
    def tuner_of(member):
        own = dataclasses.replace(settings.current(), cache=tmp_path / member.name)
        member.keep_records_in(own.cache)
        with working_with(member):
            return Tuner(device, own)

    return tuner_of


def job(body, fingerprint="f00d"):
    return Job(fingerprint, KERNEL.key, frozenset({("body", body)}))


def trial(body, fingerprint="f00d", seconds=1.0):
    kernel = Kernel(KERNEL.key, KERNEL.family, KERNEL.sizes, "doubling")
    device, schedule = Device(fingerprint, "c", ""), {"body": body}
    code = code_digest(KERNEL, schedule, backend_for("c", settings.current()))
    return Trial(kernel, device, schedule, "guess", Verdict.OK, "", seconds, code=code)


def test_workers_that_start_together_on_an_empty_database_split_the_jobs(join):
    jobs, barrier = set(map(job, range(20))), threading.Barrier(6, timeout=300)

    def work(number):
        barrier.wait()
        member = join()
        barrier.wait()
        return member.claim(set(map(job, range(3 * number, min(3 * number + 8, 20)))))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        won = list(pool.map(work, range(6)))
    assert set().union(*won) <= jobs and sum(map(len, won)) == len(set().union(*won)) == 20


def test_other_devices_and_other_studies_do_not_compete(join, device, tuner_of):
    unlike, elsewhere, member = join(), join("weekly"), join()
    unlike.publish([foreign := trial(1, seconds=1e-12)])
    assert unlike.claim({job(0)}) and elsewhere.claim({job(0, device.fingerprint)})
    with tuner_of(member) as tuner:
        assert not tuner.search([(KERNEL, 1)], math.inf, stop_early=False)
        assert tuner.trials == 3 and tuner.best(KERNEL).seconds > foreign.seconds
    elsewhere.exchange()
    assert foreign in member.records and not elsewhere.records


def test_what_a_worker_leaves_is_retried_after_the_search_too(join, device, tuner_of):
    leaver, member = join(), join(say=(said := []).append)
    with tuner_of(member) as tuner:
        tuner.measure([KERNEL], math.inf)
    illegal = job(7, device.fingerprint), job(2, device.fingerprint)._replace(kernel="unknown")
    leaver.claim({job(1, device.fingerprint), job(2), *illegal})
    assert member.finish(wait=0) == 1
    leaver.close()
    assert member.finish() == 0 and "trials to retry: 4" in said[0]
    made = [(t.schedule["body"], t.origin) for t in join().records if t.origin != "retiming"]
    assert made == [(0, "guess"), (1, "retry")]


def test_the_first_to_finish_waits_for_the_last_record(join):
    early, late = join(say=(said := []).append), join()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        finishing = pool.submit(early.finish, 300)
        eventually(lambda: said)
        late.publish([last := trial(0)])
        assert late.finish() == 0 and finishing.result() == 0
    assert early.records == [last]


@pytest.mark.parametrize(("meanwhile", "best"), [((0, 50.0), (2, 45.0)), ((1, 80.0), (1, 80.0))])
def test_times_stay_comparable_when_trials_overlap(
    meanwhile, best, join, device, tuner_of, monkeypatch
):
    """Body 2 is 10% faster than body 0, on a machine that is itself faster than the first."""

    def outcome(*_):
        other.publish([trial(meanwhile[0], device.fingerprint, meanwhile[1])])
        other.exchange()
        return worker_tasks.Result(Verdict.OK, "", [54.0], Comparison([54.0], [60.0]))

    other, member = join(), join()
    other.publish([trial(0, device.fingerprint, 100.0), trial(1, device.fingerprint, 200.0)])
    other.exchange()
    member.exchange()
    monkeypatch.setattr(TrialRunner, "_run_in_worker", outcome)
    with tuner_of(member) as tuner:
        tuner.search([(KERNEL, 1)], math.inf, stop_early=False)
        assert tuner.best(KERNEL) == ({"body": best[0]}, pytest.approx(best[1]))


def test_a_worker_that_was_taken_for_dead_comes_back(join, server, database):
    member, other = join(), join()
    member.claim({job(0)})
    server.query(database, "UPDATE trials SET state = 'FAIL' WHERE number = 0")
    other.exchange()
    assert other.orphans == {job(0)}
    member.exchange()
    other.exchange()
    assert other.taken == {job(0)} and other.size == 2


def test_a_silent_server_is_noticed_and_joined_again(join, server):
    member = join(say=(said := []).append)
    with server.silent():
        member._connection._timeout = 0.5
        member.publish([made := trial(0)])
        with pytest.warns(ZyxcWarning, match=r"lost the storage server \(no answer"):
            assert member.claim({job(1)}) == {job(1)}
    assert member.finish() == 0 and said == ["The storage server is back"]
    assert join().records == [made]


def test_a_server_that_lost_the_study_is_sent_all_of_it_again(join, server, database):
    member = join()
    member.publish([made := trial(0)])
    member.exchange()
    server.query(database, "TRUNCATE studies CASCADE")
    with pytest.warns(ZyxcWarning, match="lost the storage server"):
        member.exchange()
    assert member.finish() == 0 and join().records == [made]


def test_what_the_server_holds_is_checked(join, device, tuner_of):
    vandal, good = join(), encoded(trial(0))
    bad = [good | {"format": 99}, good | {"seconds": -1}, good | {"schedule": {"body": "0; f()"}}]
    illegal = trial(99, device.fingerprint, 1e-12)
    for junk in (
        None,
        {"records": 3},
        entry("x", [], None, False) | {"claims": [{"schedule": []}]},
        entry("x", [], None, False) | {"records": [*bad, good, encoded(illegal)]},
    ):
        vandal._connection.post(junk)
    with pytest.warns(ZyxcWarning, match="cannot be read") as caught:
        member = join()
    assert len(caught) == 1
    assert [each.identity for each in member.records] == [good["identity"], illegal.identity]
    with tuner_of(member) as tuner:
        assert tuner.best(KERNEL) is None


def test_a_study_of_another_program_or_a_newer_zyxc_is_left_alone(join, server, database):
    storage = optuna.storages.RDBStorage(server.url(database).replace("://", "+psycopg://"))
    foreign, newer = (optuna.create_study(storage=storage, study_name=name) for name in "ab")
    foreign.tell(foreign.ask(), 1.0)
    newer.set_user_attr("zyxc", {"format": 2})
    with pytest.raises(BackendError, match="another program made this study"):
        join("a")
    with pytest.raises(BackendError, match=r"format 2.*upgrade zyxc"):
        join("b")
    assert (len(foreign.trials), foreign.user_attrs, newer.trials) == (1, {}, [])
    storage.engine.dispose()


def test_a_job_that_kills_every_worker_is_given_up():
    log, retried = Log(), []
    for worker in "abc":
        log.read([entry(worker, [], [job(0)], False)], living=set())
        retried.append(bool(log.orphans))
    assert retried == [True, True, False]


def test_an_entry_of_format_1_is_read():
    text = """{"worker": "a", "records": [], "done": true,
        "claims": [{"device": "f00d", "kernel": "1-abc", "schedule": {"unroll": 4}}]}"""
    (log := Log()).read([json.loads(text)], living={"a"})
    assert log.holders == {Job("f00d", "1-abc", frozenset({("unroll", 4)})): "a"}
    assert log.done == {"a"} and not log.faults
