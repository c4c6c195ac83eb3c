"""A sample of `./run differential`."""

import differential

SEEDS = [*range(4), 202]  # In the last, one rank reads a weight while another begins a collective.


def test_random_scripts_give_pytorchs_result(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcomes = list(differential.sweep(SEEDS))
    assert len(outcomes) == len(SEEDS) * len(differential.STAGES)
    assert [outcome for outcome in outcomes if outcome[2] != differential.EQUAL] == []
