"""What is kept of a curriculum's calls, and what a new environment makes of it."""

import pickle

import numpy as np
import pytest

from voltrl.envs.curriculum import AppliedCalls, CallLog
from voltrl.settings import SetupError


class Env:
    def __init__(self):
        self.level, self.map, self.rival, self.built, self.rivals = 0, None, None, None, []
        self.inner, self._speed, self.applied = object(), 1, AppliedCalls()

    def simulators(self):
        return [self]

    def take(self, calls):
        self.applied.apply(self, calls)
        return self

    def level_up(self, by=1):
        self.level += by

    def set_map(self, cells):
        """A setter by its code."""
        self.map = np.asarray(cells)

    def add_to_map(self, cells):
        self.map = cells if self.map is None else self.map + cells

    def build(self):
        self.built = self.map[0]

    def add_rival(self, rival):
        self.rivals.append(rival)

    def set_rival(self, rival):
        self.rival = rival

    @property
    def speed(self):
        return self._speed

    @speed.setter
    def speed(self, value):
        self._speed = value


class Declared(Env):
    setter_methods = ("build",)


class Run:
    """A log and its training environment, which is made at `start` as a DataModule's is."""

    def __init__(self, state=None, trust=True, kind=Env):
        self.env, self._kind = None, kind
        self.log = CallLog(lambda call: bool(self.env and self.env.take([call])))
        if state is not None:
            self.log.load_state_dict(state, trust)

    def start(self):
        self.env = self._kind().take(self.log.for_training())
        return self

    def set(self, name, value, evaluation=False):
        self.log.add(name, (value,), None, evaluation)

    def call(self, name, *arguments, evaluation=False):
        self.log.add(name, arguments, {}, evaluation)

    def continued(self, **options):
        return Run(self.log.state_dict(), **options)

    def size(self):
        return len(pickle.dumps(self.log.for_training()))


def cells(value):
    return np.full(10_000, value)


def test_the_log_keeps_the_assignments_that_a_method_may_have_read():
    run, later = Run().start(), Run()
    for level in range(3):
        run.set("level", level)
    run.call("level_up")
    run.set("level", 9)
    later.set("level", 1)
    later.set("map", 5)
    later.log.load_state_dict(run.log.state_dict(), trust=True)
    wanted = [("level", (2,)), ("level_up", ()), ("level", (9,)), ("map", (5,))]
    assert [call[:2] for call in later.log.for_training()] == wanted
    with pytest.raises(SetupError, match="not the name"):
        later.call("__setattr__")


def test_a_repeated_call_takes_one_entry_and_is_made_as_often():
    run = Run().start()
    for _ in range(2000):
        run.call("level_up")
    assert len(run.log.state_dict()) == 1
    assert run.env.level == run.continued().start().env.level == 2000


def test_a_setter_keeps_its_latest_call_and_spares_a_method_that_adds_up():
    run = Run().start()
    run.call("level_up", 2)
    run.call("level_up", 3)
    for number in range(100):
        run.call("set_map", cells(number))
    assert run.size() < 2 * cells(0).nbytes
    env = run.continued().start().env
    assert (env.map[0], env.level) == (99, 5)


def test_a_method_that_may_add_up_is_refused_once_its_calls_are_dropped():
    run = Run().start()
    for _ in range(8):
        run.call("add_to_map", cells(run.env.level))
        run.set("level", run.env.level + 1)
    assert (run.log.is_whole, run.continued().start().env.map[0]) == (True, 28)
    run.call("add_to_map", cells(8))
    assert (run.log.is_whole, run.env.map[0]) == (False, 36)
    with pytest.raises(SetupError, match=r'setter_methods = \["add_to_map"\]'):
        run.continued().start()


def test_calls_between_assignments_stay_bounded_and_a_declared_setter_continues():
    run = Run().start()
    for number in range(100):
        run.set("map", cells(number))
        run.call("build")
    run.set("map", cells(-1))
    assert run.size() < 3 * cells(0).nbytes
    with pytest.raises(SetupError, match="earlier calls of build"):
        run.continued().start()
    env = run.continued(kind=Declared).start().env
    assert (env.built, env.map[0]) == (99, -1)


def test_no_call_is_dropped_before_training_and_evaluation_have_had_it():
    run, evaluated = Run(), Env()
    for number in range(20):
        run.call("add_to_map", cells(number), evaluation=True)
    run.start()
    for epoch in range(1, 4):
        for number in range(20):
            run.call("add_to_map", cells(number), evaluation=True)
        evaluated.take(run.log.for_evaluation())
        assert evaluated.map[0] == run.env.map[0] == 190 * (epoch + 1)
    assert len(run.log.for_evaluation()) == 1


def test_a_new_worker_is_not_set_back_by_the_calls_that_its_predecessor_was_sent():
    sent = []
    log = CallLog(lambda call: not sent.append(call))
    log.add("level", (1,), None, False)
    log.add("level", (2,), None, True)
    log.add("level_up", (), {}, False)
    log.add("level_up", (), {}, False)
    assert Env().take(log.for_training()).take(sent).level == 4


def test_evaluation_is_owed_the_repeats_since_it_last_played():
    run = Run().start()
    for count in range(5):
        run.call("level_up", evaluation=True)
        if count == 1:
            run.log.for_evaluation()
    later = run.continued().continued()
    env = Env().take(later.log.already_evaluated())
    assert (env.level, env.take(later.log.for_evaluation()).level) == (2, 5)


@pytest.mark.parametrize(("method", "given"), [("add_rival", 3), ("set_rival", 1)])
def test_objects_are_given_again_as_often_as_the_method_needs(method, given):
    run = Run().start()
    for rival in (min, max, abs):
        run.call(method, rival)
    for count in range(given + 1):
        later = run.continued().start()
        for rival in (min, max, abs)[3 - count :]:
            later.call(method, rival)
        if count < given:
            with pytest.raises(SetupError, match=method):
                later.log.require_given_again()
    later.log.require_given_again()
    assert (later.env.rival, later.env.rivals) == (run.env.rival, run.env.rivals)


def test_an_object_that_a_stored_call_may_read_is_needed_first():
    run = Run().start()
    run.set("map", range(4, 9))
    run.call("build")
    with pytest.raises(SetupError, match="give it again in a callback's on_fit_start"):
        run.continued().start()
    later = run.continued()
    later.set("map", range(4, 9))
    assert later.start().env.built == 4


def test_without_trust_a_checkpoint_calls_only_what_the_program_has_called():
    run = Run().start()
    run.call("level_up", 5)
    with pytest.raises(SetupError, match=r"level_up.*--trust \(in Python, trust=True\)"):
        run.continued(trust=False).start()
    later = Run()
    later.call("level_up")
    later.log.load_state_dict(run.log.state_dict(), trust=False)
    assert later.start().env.level == 5


@pytest.mark.parametrize("name", ["speed", "level_up", "inner"])
def test_without_trust_a_checkpoint_sets_only_plain_data(name):
    run, env = Run().start(), Env()
    run.set("level", 3)
    assert run.continued(trust=False).start().env.level == 3
    run.set(name, 2)
    with pytest.raises(SetupError, match=f"{name}.*--trust"):
        env.take(run.continued(trust=False).log.for_training())
    assert env.level == 0
    assert getattr(run.continued().start().env, name) == 2
