"""The logic of admission, and of what a cut costs, with no server."""

import random
from collections import Counter

import pytest

from surefoot.serve.admission.chats import names_of
from surefoot.serve.admission.desk import Desk
from surefoot.serve.admission.messages import Ask, Gauged, Granted, Leave, Precedence, Refused, Revoked, State
from surefoot.serve.admission.room import Room
from surefoot.serve.replicas.cut_cost import HALF_LIFE, CutCost, Size


class Worker:
    def __init__(self, desk):
        self.desk, self.heard, self.asked = desk, [], 0
        desk.join(self)

    def __call__(self, message):
        self.heard.append(message)

    def ask(self, lanes=("a",), room=1, patience=600, **fields):
        self.asked += 1
        self.desk.handle(self, Ask(self.asked, dict.fromkeys(lanes, room), self.asked, patience=patience, **fields))
        return self.asked

    def leave(self, number, served=False):
        self.desk.handle(self, Leave(number, served))

    def got(self, kind=Granted):
        return [each for each in self.heard if type(each) is kind]

    def ids(self, kind=Granted):
        return [each.id for each in self.got(kind)]


@pytest.mark.parametrize("seed", range(20))
def test_no_lane_is_ever_overfull_nor_idle_while_one_waits_for_it(seed):
    chance, desk = random.Random(seed), Desk(None, 12)
    workers, seated, waiting = [Worker(desk) for _ in range(3)], {}, {}
    for _ in range(400):
        worker, roll = chance.choice(workers), chance.random()
        if roll < 0.55:
            lanes, turn = chance.sample("abc", chance.randint(1, 3)), chance.choice([*Precedence, Precedence.NEW])
            chats = {"follows": chance.choice("xyz"), "chat": chance.choice("xyz")}
            waiting[worker, worker.ask(lanes, 2, turn=turn, client=chance.choice("pq"), **chats)] = lanes, turn
        elif roll < 0.98 and (seated or waiting):
            worker, number = key = chance.choice([*seated, *seated, *waiting])
            worker.leave(number), seated.pop(key, None), waiting.pop(key, None)
        else:
            desk.part(worker)
            seated, waiting = ({k: v for k, v in each.items() if k[0] is not worker} for each in (seated, waiting))
            workers[workers.index(worker)] = Worker(desk)
        for each in workers:
            for message in each.heard:
                if type(message) is Granted:
                    assert message.lane in waiting.pop((each, message.id))[0]
                    seated[each, message.id] = message.lane
                elif type(message) is not State:
                    del (seated if type(message) is Revoked else waiting)[each, message.id]
            each.heard.clear()
        used = Counter(seated.values())
        assert max(used.values(), default=0) <= 2 and len(waiting) <= 12
        assert all(used[lane] == 2 for lanes, turn in waiting.values() if turn < Precedence.SPARE for lane in lanes)


def test_a_client_with_many_requests_does_not_keep_another_out():
    worker = Worker(Desk(None, 5))
    flood = [worker.ask(room=2, client="batch") for _ in range(7)]
    chat = worker.ask(room=2, client="chat")
    assert worker.ids(Refused) == flood[-1:] and worker.ask(room=2, client="batch") == worker.ids(Refused)[-1]
    for number in flood[:2]:
        worker.leave(number)
    assert worker.ids() == [*flood[:2], chat, flood[2]]


def test_a_wait_that_would_be_too_long_is_refused_at_once(monkeypatch):
    now, worker = [0.0], Worker(Desk(None, 1000))
    monkeypatch.setattr("surefoot.serve.admission.desk.monotonic", lambda: now[0])
    first = worker.ask()
    now[0] = 10
    worker.leave(first, served=True)
    asked = [worker.ask(patience=25) for _ in range(5)]
    assert worker.got(Refused) == [Refused(asked[-1], 40)]


@pytest.mark.parametrize("was_full", [False, True])
def test_a_burst_is_not_refused_by_a_room_that_may_yet_grow(monkeypatch, was_full):
    now, worker = [0.0], Worker(Desk(None, 1000))
    monkeypatch.setattr("surefoot.serve.admission.desk.monotonic", lambda: now[0])
    early = [worker.ask(room=None) for _ in range(3)]
    for _ in range(2):
        worker.desk.handle(worker, Gauged("a", 2, int(was_full)))
    now[0] = 60
    for number in early:
        worker.leave(number, served=True)
    for _ in range(200):
        worker.ask(room=None)
    assert worker.ids(Refused) == []
    for _ in range(3):
        worker.desk.handle(worker, Gauged("a", 2, 1))
    assert [worker.ask(room=None)] == worker.ids(Refused)


def test_a_begun_reply_goes_first_and_spare_work_gives_way():
    worker = Worker(Desk(None, 9))
    spare, later = (worker.ask(turn=Precedence.SPARE, patience=None) for _ in range(2))
    new, newer, begun = worker.ask(), worker.ask(), worker.ask(turn=Precedence.BEGUN, patience=None)
    for number in (new, begun, newer):
        worker.leave(number)
    assert (worker.ids(), worker.ids(Revoked)) == ([spare, new, begun, newer, later], [spare])


def test_idle_work_runs_alone_or_among_many_but_not_beside_a_few():
    worker = Worker(Desk(20, 9))
    first, client = worker.ask(turn=Precedence.IDLE, patience=None), worker.ask()
    second = worker.ask(turn=Precedence.IDLE, patience=None)
    assert (worker.ids(), worker.ids(Revoked)) == ([first, client], [first])
    worker.leave(client)
    assert worker.ids()[-1] == second
    for _ in range(8):
        worker.ask()
    third, _ = worker.ask(turn=Precedence.IDLE, patience=None), worker.ask()
    assert third in worker.ids() and worker.ids(Revoked) == [first, second]


def test_a_next_turn_waits_a_little_for_its_cache_but_not_for_ever():
    worker = Worker(Desk(None, 99))
    worker.ask("a", chat="mine"), worker.ask("b")
    follower, others = worker.ask("ab", follows="mine"), [worker.ask("ab") for _ in range(6)]
    for _ in range(5):
        worker.leave(worker.ids()[-1])
    assert worker.ids()[2:] == [*others[:4], follower]


def test_with_a_room_of_0_nothing_is_held_and_no_queue_is_minded():
    worker = Worker(Desk(0, 0))
    assert [worker.ask() for _ in range(3)] == worker.ids()
    for _ in range(2):
        worker.desk.handle(worker, Gauged("a", 1, 2))
    assert worker.got(State)[-1] == State("a", wait=0.0)


def follow(capacity, clients, others=lambda _: 0, seconds=400):
    """Each second, the proxy's requests that run and those that wait in the engine."""
    room, history = Room(), []
    room.read(0, 0, 0, False, 0)
    for now in range(seconds):
        seated = min(clients, room.size or clients)
        running = min(capacity(now), seated + others(now))
        history.append((min(seated, running), waiting := seated + others(now) - running))
        room.read(running, waiting, seated, seated < clients, now)
    return room, history


@pytest.mark.parametrize("capacity", [1, 4, 256])
def test_the_room_is_found_and_seldom_tried_again(capacity):
    room, history = follow(lambda _: capacity, 4 * capacity)
    assert room.size == capacity and all(ours == capacity for ours, _ in history[5:])
    assert sum(bool(waiting) for _, waiting in history[8:]) < 0.04 * len(history)


def test_a_batch_that_comes_at_once_is_not_poured_into_the_engines_queue():
    assert max(waiting for _, waiting in follow(lambda _: 100, 5000)[1]) < 100


def test_a_load_that_grows_is_never_held():
    room = Room()
    for now, seated in enumerate((0, 5, 9, 16, 30, 2, 50)):
        assert seated <= (room.size or 0)
        room.read(seated, 0, seated, False, now)


def test_the_room_comes_back_soon_after_long_prompts_took_the_memory():
    _, history = follow(lambda now: 3 if 20 <= now < 25 else 200, 800, seconds=45)
    assert history[24][0] == 3 and history[-1][0] == 200


def test_room_is_left_for_a_few_other_clients_but_nothing_is_held_behind_many():
    assert follow(lambda _: 8, 32, others=lambda _: 2)[0].size == 6
    assert follow(lambda _: 8, 32, others=lambda _: 30)[0].size is None


def chat(*turns, **more):
    return {"messages": [{"role": role, "content": text} for role, text in turns], **more}


def test_a_conversation_is_known_at_its_next_turn():
    start = ("system", "Be brief."), ("user", [{"type": "text", "text": "Hi", "cache_control": {}}])
    second = start[0], ("user", "Hi"), ("assistant", "Hello."), ("user", "Look it up.")
    third = *second, ("assistant", None), ("tool", "4"), ("tool", "5")
    names = [names_of(chat(*turns), "key") for turns in (start, second, third)]
    assert [before for before, _ in names] == ["", names[0][1], names[1][1]] and len({now for _, now in names}) == 3
    assert names_of(chat(*second), "other")[0] != names[1][0]
    for body in ({}, {"messages": []}, {"input": [5, None, {"output": [[]]}]}, {"prompt": [[1]]}, {"input": "\ud800"}):
        assert len(names_of(body, "")) == 2


@pytest.fixture
def now(monkeypatch):
    now = [1.0]
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 0.25)
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.time.monotonic", lambda: now[0])
    return now


def test_cuts_stop_while_resumes_are_slow_but_not_for_one_reply_alone(now):
    cost, size = CutCost(), Size(100, 1000)
    for _ in range(5):
        cost.resumed("one", 20, size)
    assert cost.is_worth_it("end", 10, size, 0, False)
    cost.resumed("another", 20, size)
    assert not cost.is_worth_it("end", 10, size, 0, False)
    assert cost.is_worth_it("end", 60, size, 0, False) and not cost.is_worth_it("probe", 60, size, 0, False)
    now[0] += 2 * HALF_LIFE
    assert cost.is_worth_it("end", 10, size, 0, False) and not cost.is_worth_it("end", 10, size, 6, False)


@pytest.mark.parametrize(
    ("reread", "prompt", "allowed"),
    [(100, 50_000, ["end", "probe"]), (2000, 50_000, ["end"]), (3000, 1000, ["end"]), (3000, 50_000, [])],
    ids=["a block", "the thought", "all of a short prompt", "all of a long one"],
)
def test_a_full_engine_is_not_made_to_read_more_than_is_saved(now, reread, prompt, allowed):
    cost = CutCost()
    for reply in "ab":
        cost.resumed(reply, 0.001, Size(1000, 2000)).reread = reread
    worth = [[p for p in ("end", "probe") if cost.is_worth_it(p, 60, Size(prompt, 4000), 0, full)] for full in (1, 0)]
    assert worth == [allowed, ["end", "probe"]]


def test_without_gauges_a_queue_is_told_from_one_slow_request(now):
    cost = CutCost()

    def wait_after(*events):
        for event, reply in events:
            getattr(cost, event)(reply)
            now[0] += 1
        return cost.queue_wait()

    assert wait_after(("sent", "a"), ("heard", "a"), ("sent", "slow")) == 1  # it may run only one at a time
    assert wait_after(("sent", "b"), ("heard", "b")) == 0
    assert wait_after(("sent", "c")) == 0 and wait_after(("sent", "d")) == 1
