"""The proof that a wait can never end, against a simulation, and the report's size."""

import json
import random

import pytest

from instep.distributed.exchange.watchdog.findings import Note, Waits


def running(count=0):
    return Note("is in no collective", "", {"c:job": count}, 0)


def waiting(count=1, place=""):
    return Note("waits in all_reduce", place, {"c:job": count}, 0, True, "c:job", is_blocked=True)


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_that_would_finish_is_never_called_stuck(seed):
    """Ranks run random programs of blocking collectives on random groups, and are asked at every step."""
    chance = random.Random(seed)
    for _ in range(50):
        size = chance.randint(2, 5)
        groups = {f"c:{n}": chance.sample(range(size), chance.randint(2, size)) for n in range(3)}
        order = chance.choices(list(groups), k=6)
        programs = [[name for name in order if rank in groups[name]] for rank in range(size)]
        if chance.random() < 0.6:
            chance.shuffle(chance.choice(programs))
        counts = [{name: 0 for name in groups if rank in groups[name]} for rank in range(size)]
        inside, called_stuck = [None] * size, set()

        while True:
            notes = {
                rank: Note("", "", dict(counts[rank]), 0, bool(name), name, bool(name) or not programs[rank])
                for rank, name in enumerate(inside)
            }
            stuck = Waits(notes, size).never_ending()
            called_stuck |= {rank for rank, note in stuck.items() if note.is_waiting}
            movers = [
                rank
                for rank, name in enumerate(inside)
                if (
                    all(counts[each][name] >= counts[rank][name] for each in groups[name])
                    if name
                    else programs[rank]
                )
            ]
            if not movers:
                break
            rank = chance.choice(movers)
            assert rank not in called_stuck
            inside[rank] = None if inside[rank] else programs[rank].pop(0)
            if inside[rank]:
                counts[rank][inside[rank]] += 1
        assert called_stuck == {rank for rank, name in enumerate(inside) if name}


@pytest.mark.parametrize("waits_on", ["c:job", None])
def test_counts_that_have_drifted_do_not_make_a_slow_collective_a_circle(waits_on):
    notes = {rank: waiting(count=5 + rank)._replace(waits_on=waits_on) for rank in range(3)}
    assert Waits(notes, 3).never_ending() == {}
    assert Waits(notes, 3).findings(30, False, None).blame.startswith("All ranks have arrived")


def test_ranks_that_have_left_a_slow_operation_are_not_at_a_different_one():
    ahead, slow = waiting(count=6)._replace(kind="barrier"), waiting(count=5)._replace(kind="all_reduce")
    assert Waits({0: ahead, 1: slow}, 2).never_ending() == {}
    assert Waits({0: ahead, 1: slow._replace(waits_on=None, kind="DDP")}, 2).never_ending() == {}
    assert Waits({0: ahead._replace(counts=slow.counts), 1: slow}, 2).never_ending().keys() == {0, 1}


def test_a_rank_that_does_not_answer_proves_nothing():
    finished = running()._replace(is_blocked=True)
    assert Waits({0: waiting(), 1: finished}, 2).never_ending().keys() == {0, 1}
    assert Waits({0: waiting(), 1: finished}, 3).never_ending() == {}


def test_the_findings_of_a_large_world_are_short_and_keep_the_rank_to_blame():
    notes = {rank: waiting(place=f"train.py:{rank % 97}") for rank in range(4096)} | {4000: running()}
    findings = Waits(notes, 4096).findings(30, never_ends=False, is_overdue=None)
    assert len(json.dumps(findings)) < 3000
    assert "\n  rank 4000 " in findings.table
    assert findings.table.endswith(" more")
    assert findings.blame == "The job is held up by rank 4000."


def test_a_save_excuses_only_the_wait_for_the_rank_that_saves():
    saving = running()._replace(is_long_work=True)
    assert Waits({0: waiting(), 1: saving}, 2).findings(30, False, None).is_excused
    assert not Waits({0: waiting(), 1: saving, 2: running()}, 3).findings(30, False, None).is_excused
    assert (
        not Waits({0: waiting()._replace(is_long_work=True), 1: running()}, 2)
        .findings(30, False, None)
        .is_excused
    )
