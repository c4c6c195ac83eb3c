"""What the daemon keeps of loads and clean exits, for the next trainer and the next daemon."""

import struct

import pytest
from daemons import wait_until
from raw_session import RawSession, RefusedError
from supervisor import SupervisedDaemon
from test_restart import inherit

TENSOR = (
    'tensors {{ name: "w{0}" shape: 1 dtype: 1 slot_dtype: 1 }} segments {{ tensor: {0} count: 1 }}'
)
WRITE_TWO = r'write { state: STATE_MASTER dtype: 1 data: "\000\000\000\100" }'
PREPARE = "prepare { sequence: 1 loss_scale: 1 groups {} }"


def add(index):
    return f"add {{ {TENSOR.format(index)} exchange_bytes: 4 number: {index + 1} }}"


def restore(steps, tensors=1):
    counts = f"steps: {steps} tensor_steps: {[steps] * tensors} load_id: {steps}"
    return f"restore {{ {counts} settings {{ loss_scale: 1 }} }}"


def create(daemon, *requests, job="job", job_id=1):
    """A trainer whose job is whole at step 1, and which then makes these requests and dies."""
    with RawSession(daemon, f'name: "{job}" job_id: {job_id}') as trainer:
        for request in (add(0), restore(1), *requests):
            trainer.call(request)


def attach(daemon, job="job"):
    return RawSession(daemon, f'name: "{job}" mode: MODE_ATTACH')


def progress(daemon, job="job"):
    with attach(daemon, job) as trainer:
        return trainer.greeting.progress


def master(trainer):
    return struct.unpack("f", trainer.call("read { state: STATE_MASTER count: 1 }").data)[0]


@pytest.fixture
def kept():
    with SupervisedDaemon() as daemon:
        yield daemon


def test_a_load_outlives_trainer_and_daemon_and_is_made_again(kept):
    folder = b"\xff\0" * 4096
    begin = 'begin_load { folder: "%s" }' % (r"\377\000" * 4096)
    create(kept, add(1), begin, WRITE_TWO, begin)
    kept.restart()
    with attach(kept) as trainer:
        found = trainer.greeting.progress
        assert (found.loading, found.load_has_written, found.load_id) == (folder, True, 1)
        assert (
            found.extents == trainer.call("refill_slots { take_over: true }").progress.extents == 2
        )
        assert trainer.call("describe { extent: 1 }").add.tensors[0].name == b"w1"
        for request in (add(0), add(1), begin, WRITE_TWO, restore(7, 2), restore(7, 2)):
            trainer.call(request)
    kept.restart()
    with attach(kept) as trainer:
        found = trainer.greeting.progress
        assert (found.HasField("loading"), found.damage) == (False, b"")
        assert (found.steps, found.load_id, master(trainer)) == (7, 7, 2)
        trainer.call("close {}")
    wait_until(lambda: kept.store == [])


@pytest.mark.parametrize("change", [WRITE_TWO, "count { set: true steps: 5 }"])
def test_a_load_can_be_abandoned_only_until_it_has_written(kept, change):
    create(kept, add(1), "begin_load {}", "count {}")
    with attach(kept) as trainer:
        found = trainer.greeting.progress
        assert (found.HasField("loading"), found.load_has_written) == (True, False)
        trainer.call("abandon_load {}")
        found = trainer.call("refill_slots { take_over: true }").progress
        assert (found.HasField("loading"), found.damage, found.extents) == (False, b"", 1)
        trainer.call("begin_load {}")
        trainer.call(change)
        with pytest.raises(RefusedError, match="cannot be abandoned"):
            trainer.call("abandon_load {}")
    assert progress(kept).load_has_written


def test_an_open_load_is_neither_read_nor_trained_on(kept, tmp_path):
    create(kept, PREPARE, "begin_load {}", WRITE_TWO)
    with attach(kept) as trainer:
        epoch = trainer.greeting.epoch
        for request in (PREPARE, f"commit {{ epoch: {epoch} sequence: 1 skip: true }}"):
            with pytest.raises(RefusedError, match="has begun and not ended"):
                trainer.call(request)
        with pytest.raises(RefusedError, match="has begun and not ended"):
            RawSession(kept, f"job_id: 1 mode: MODE_BORROW epoch: {epoch}")
        with RawSession(kept, "job_id: 1 mode: MODE_BORROW") as reader:
            reader.call("describe {}")
            with pytest.raises(RefusedError, match="has begun and not ended"):
                reader.call("fetch { states: 1 }")
        assert "load that has not ended" in kept.ctl("export", "job", tmp_path / "w").stderr
        with pytest.raises(RefusedError, match="the limit is 8192"):
            trainer.call(f'begin_load {{ folder: "{"x" * 8193}" }}')


@pytest.mark.parametrize("ending", ["step", "restore"])
def test_a_clean_exit_is_reported_until_the_state_moves_on(kept, ending):
    create(kept, "close { keep: true }", job="stopped", job_id=2)
    create(kept, "close { keep: true clean: true }")
    kept.restart()
    assert not progress(kept, "stopped").left_cleanly
    assert progress(kept).left_cleanly
    with attach(kept) as trainer:
        assert trainer.greeting.progress.left_cleanly
        commit = f"commit {{ epoch: {trainer.greeting.epoch} sequence: 1 skip: true }}"
        for request in (PREPARE, commit) if ending == "step" else (restore(2),):
            trainer.call(request)
    assert not progress(kept).left_cleanly


def test_a_trainer_that_was_fenced_out_cannot_report_a_clean_exit(kept):
    create(kept)
    with attach(kept) as old, attach(kept):
        old.call("close { keep: true clean: true }")
    assert not progress(kept).left_cleanly


def test_jobs_kept_in_layout_3_are_taken_over(tmp_path):
    with SupervisedDaemon(inherited=inherit(tmp_path, 3)) as daemon:
        found = progress(daemon, "loading")
        assert (found.loading, found.load_has_written, found.load_id) == (b"/saved", True, 1)
        assert (found.left_cleanly, progress(daemon, "finished").left_cleanly) == (False, True)
        with attach(daemon, "loading") as trainer:
            assert master(trainer) == 2
