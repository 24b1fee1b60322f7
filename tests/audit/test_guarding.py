"""The estimate, the guard and the advice, on seeded streams whose truth is known."""

import itertools
import math
import sqlite3

import numpy as np
import pytest
from msgspec.structs import astuple

from surefoot.audit.advice import recommend
from surefoot.audit.audits import Audit, run_audit
from surefoot.audit.compare import Answer
from surefoot.audit.estimate import estimate
from surefoot.audit.guard import Guard
from surefoot.audit.tally import FIELDS, Tally
from surefoot.control.request import Request
from surefoot.errors import SurefootError
from surefoot.presets import Steering

SUM = Request.of("What is 17 * 23?")
CALM, LOSS, NOISE = Audit("same", "value", 0.0), Audit("changed", "value", 1.0), Audit("changed", "value", -1.0)
UNSEEN, UNCHECKED = Audit("not comparable", "no judge", None), Audit("changed", "value", None)


@pytest.fixture(scope="module")
def default():
    return Steering.of()


async def audit_of(*letters):
    """`-` ran out of tokens, and `?` was dropped."""
    known = {"-": Answer(finish="length", tokens=100), "?": None}
    steered, *rest = (known.get(each, Answer(f"\\boxed{{{each}}}", tokens=100)) for each in letters)

    async def finish():
        return rest.pop(0)

    return (await run_audit(SUM, steered, finish, 30))[0]


def tally(**counts):
    audits = {"calm": CALM, "loss": LOSS, "noise": NOISE, "unseen": UNSEEN, "unchecked": UNCHECKED}
    return Tally(*map(int, sum(np.array(astuple(Tally.of_audit(audits[k]))) * n for k, n in counts.items())))


def fed(guard, audits, steering, cut_share=1.0):
    """Until its first step."""
    epoch = guard.epoch
    for audit in audits:
        if (guard := guard.observe(audit, epoch, cut_share, steering, "maths")).epoch != epoch:
            break
    return guard


def stream(random, n, loss, noise):
    return [(LOSS, NOISE, CALM)[at] for at in random.choice(3, n, p=[loss + noise, noise, 1 - loss - 2 * noise])]


async def test_the_mean_excess_is_exactly_the_change_beyond_noise():
    steered, unsteered = {"1": 0.4, "2": 0.5, "-": 0.1}, {"1": 0.7, "2": 0.1, "-": 0.2}
    mean = 0
    for first, *rest in itertools.product("12-", repeat=4):
        mean += steered[first] * math.prod(map(unsteered.get, rest)) * (await audit_of(first, *rest)).excess
    assert mean == pytest.approx((0.7 * 0.6 + 0.1 * 0.5) - (0.7 * 0.3 + 0.1 * 0.9))


@pytest.mark.parametrize(
    ("letters", "counts"),
    [
        ("11", {"same": 1, "audit_tokens": 70}),
        ("1222", {"changed": 1, "up": 1, "audit_tokens": 210}),
        ("12?1", {"changed": 1, "down": 1, "audit_tokens": 140}),
        ("12??", {"changed": 1, "unchecked": 1, "audit_tokens": 70}),
        ("1---", {"rescued": 1, "audit_tokens": 210}),
        ("--", {"unanswered": 1, "audit_tokens": 70}),
    ],
)
async def test_what_an_audit_spends_and_counts(letters, counts):
    assert Tally.of_audit(await audit_of(*letters)) == Tally(audits=1, **counts)
    assert await audit_of("1", "?") is None


def test_sqlite_adds_tallies_as_python_does():
    each = [Tally.of_reply(True, 5), Tally.of_audit(Audit("changed", "value", 0.5, 1, 3_000_001, 7)), Tally(dropped=1)]
    db = sqlite3.connect(":memory:")
    db.execute(f"create table t ({', '.join(f'{name} numeric' for name in FIELDS)})")
    db.executemany(f"insert into t values ({', '.join('?' * len(FIELDS))})", map(astuple, each))
    assert Tally(*db.execute(f"select {', '.join(f'total({n})' for n in FIELDS)} from t").fetchone()) == sum(
        each, Tally()
    )
    db.close()


@pytest.mark.parametrize(("n", "loss", "noise"), [(5, 0.3, 0.1), (100, 0.02, 0), (100, 0.02, 0.05)])
def test_the_interval_covers_rare_changes_and_few_audits(n, loss, noise):
    drawn = np.random.default_rng(7).multinomial(n, [loss + noise, noise, 1 - loss - 2 * noise], 200)
    found = [estimate(tally(loss=a, noise=b, calm=c)).beyond for a, b, c in drawn]
    assert np.mean([each.low <= loss <= each.high for each in found]) >= 0.94


def test_shares_of_all_answers_and_what_could_not_be_seen():
    found = estimate(tally(calm=90, loss=7, noise=3, unseen=100) + Tally(answers=1000, cut=500))
    assert (found.changed.value, found.noise, found.beyond_of_all.value) == pytest.approx((0.1, 0.06, 0.02))
    assert found.beyond_of_all.high < 0.07 and found.worst_of_all > 0.25
    assert estimate(tally(calm=100)).changed.high == pytest.approx(1 - 0.025**0.01, rel=0.1)  # Clopper and Pearson's
    assert estimate(tally(calm=90, unchecked=10)).beyond.high > 0.15
    assert estimate(tally(unseen=50)).beyond is estimate(Tally()).saved is None


def test_the_saving_is_net_of_audits_and_idle_probes():
    audits = [Tally.of_audit(Audit("same", "value", 0.0, 100, 150 + 100 * (n % 2), 50)) for n in range(20)]
    found = estimate(sum(audits, Tally(answers=200, cut=100, tokens=30_500, overhead=500)))
    assert found.saved_per_cut == pytest.approx((100, 76, 124), abs=0.1)
    assert (found.saved.value, found.net_saved.value) == pytest.approx((9500 / 40_000, 8500 / 40_000))


def test_the_guard_seldom_trips_at_the_limit_and_catches_a_loss(default):
    random = np.random.default_rng(7)
    trips = [sum(fed(Guard(), stream(random, 500, p, 0.01), default).epoch for _ in range(100)) for p in (0.02, 0.07)]
    assert trips[0] <= 5 and trips[1] >= 90


def test_it_catches_harm_that_begins_late(default):
    random = np.random.default_rng(7)
    calm = fed(Guard(), stream(random, 10_000, 0, 0.02), default)
    assert not calm.epoch and fed(calm, stream(random, 1500, 0.07, 0.02), default).epoch


def test_the_limit_is_a_share_of_all_answers(default):
    audits = stream(np.random.default_rng(7), 1000, 0.1, 0)
    assert [fed(Guard(), audits, default, share).epoch for share in (0, 0.1, 1)] == [0, 0, 1]


def test_steps_tighten_then_stop_and_can_be_undone(default):
    guard, settings = Guard(), []
    while not guard.off:
        guard = fed(guard, [LOSS] * 20, default)
        assert guard.observe(LOSS, guard.epoch - 1, 1, default, "maths") == guard and not guard.audits
        settings.append((applied := guard.applied(default)) and applied.checked().max_loss)
    assert settings == [0.01, 0.005, None]
    assert guard.undone().applied(default) is default and guard.undone().epoch == 4
    assert fed(Guard(), [LOSS] * 20, Steering.of("paper")).off
    assert fed(Guard(), [UNSEEN, UNCHECKED] * 100, default).evidence < Guard().evidence


def test_a_stored_state_is_read_or_refused():
    stored = '{"version":1,"epoch":1,"off":false,"max_loss":0.01,"audits":3,"wealth":[0.9,1.5,2.0]}'
    assert Guard.loads(stored) == Guard(epoch=1, max_loss=0.01, audits=3, wealth=(0.9, 1.5, 2.0))
    assert Guard.loads(stored).dumps() == stored
    for bad in ("", "[]", "{}", stored.replace(":1,", ":2,", 1), stored.replace("0.9,", ""), stored.replace("3", "-3")):
        with pytest.raises(SurefootError, match="guard's state"):
            Guard.loads(bad)


@pytest.mark.parametrize(
    ("counts", "action", "max_loss"),
    [
        ({"calm": 300}, "keep", None),
        ({"calm": 30}, "more", None),
        ({"calm": 1930, "loss": 70}, "tighten", 0.01),
        ({"calm": 70, "loss": 30}, "off", None),
        ({"calm": 300, "unseen": 300}, "judge", None),
        ({"unseen": 300}, "judge", None),
    ],
)
def test_advice(default, counts, action, max_loss):
    advice = recommend(tally(**counts), default, "maths")
    assert (advice.action, advice.max_loss) == (action, max_loss)
    if action == "more":
        assert advice.more < 200 and recommend(tally(calm=30 + advice.more), default, "maths").action == "keep"
