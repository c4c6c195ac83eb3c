"""A sample of `./run frameworks`, and resuming a stock Trainer that was killed."""

import dataclasses

import pytest
import torch
from framework_runs import (
    PREFIX,
    Accelerate,
    Trl,
    distance,
    execute,
    expect_loadable,
    expect_same_bits,
    save_model,
    saved_weights,
    train,
)

STAGE = 3 if hasattr(torch.cpu.Stream, "record_event") else 2  # Old FSDP2 needs a GPU.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def test_trl_that_is_killed_goes_on_from_its_live_step_as_the_stock_run_does(model, tmp_path):
    wanted = train(Trl(None, "SFT", ("--best",)), model, tmp_path / "stock", prefix=())
    named, output = (*PREFIX, "--job", "trl", "--resume"), tmp_path / "ours"
    dying = Trl(STAGE, "SFT", ("--best", "--die-after=2"))
    assert "SIGKILL" in execute([*named, *dying.command(model, output, None)]).stdout
    assert not (output / "checkpoint-2").exists()
    found = train(Trl(STAGE, "SFT", ("--best",)), model, output, prefix=named)
    assert list(found) == [3, 4, 5, 6]
    expect_loadable(output / "checkpoint-2")  # The evaluation and the save that were due.
    torch.testing.assert_close(*map(saved_weights, (output, tmp_path / "stock")), rtol=0, atol=1e-4)
    assert distance(found, wanted) < 1e-4
    expect_loadable(output)


@pytest.mark.long  # TRL, above, also reaches the engine through Accelerate.
def test_an_accelerate_loop_gives_the_stock_runs_losses_and_norms(model, tmp_path):
    found = train(Accelerate(2), model, tmp_path / "ours")
    assert len(found) == 6
    assert distance(found, train(Accelerate(None), model, tmp_path / "stock", prefix=())) < 1e-4


@pytest.mark.long  # DeepSpeed first compiles its operators.
def test_an_accelerate_loop_gives_the_real_deepspeeds_losses_and_norms(model, tmp_path):
    found = train(Accelerate(2), model, tmp_path / "ours")
    assert len(found) == 6
    assert distance(found, train(Accelerate(2), model, tmp_path / "real", prefix=())) < 1e-4


@pytest.mark.long
@pytest.mark.timeout(900)
def test_each_way_to_resume_a_stock_trainer_gives_the_same_bits(model, tmp_path):
    case = Trl(2, "SFT")
    train(case, model, tmp_path / "calm")
    for name, flags, checkpoint, step, first in [
        ("in-the-next-epoch", ("--job=a", "--resume"), None, 5, 6),
        ("newer-than-the-scripts", ("--job=b", "--resume"), "checkpoint-2", 4, 5),
        ("from-a-folder", ("--resume-from", tmp_path / "from-a-folder"), None, 5, 1),
    ]:
        output, dying = tmp_path / name, dataclasses.replace(case, flags=(f"--die-after={step}",))
        execute([*PREFIX, *flags, *dying.command(model, output, None)])
        log = train(case, model, output, checkpoint and output / checkpoint, (*PREFIX, *flags))
        assert first in log, name
        expect_same_bits(output, tmp_path / "calm")
    other = execute(
        [*PREFIX, "--job=a", "--resume", *case.command(model, tmp_path / "other", None)]
    )
    assert "another training: output_dir" in other.stdout
