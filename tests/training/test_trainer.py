"""The training loop, learning-rate schedules and loss functions."""

import math
import time

import numpy as np
import pytest
import torch

from mapsam_edge.training.losses import CROSS_ENTROPY_DICE_LOSS, MaskLoss
from mapsam_edge.training.presets import PRESETS, Budget, Schedule
from mapsam_edge.training.trainer import Callback, Trainer
from mapsam_runtime.errors import InputError


class LinearTrainer(Trainer):
    def __init__(self, budget):
        network = torch.nn.Linear(1, 1)
        super().__init__(network, None, {network: 1.0}, Schedule(0.1, 0), budget)

    def set_labelled_samples(self, samples):
        raise NotImplementedError

    def compute_loss(self, step):
        return self.network(torch.ones(1)).square().sum()


def test_trainer_calls_each_callback_once_across_resume(tmp_path):
    callback_steps = []

    def record_step():
        callback_steps.append(trainer.state.step)

    callbacks = [Callback(fraction, record_step) for fraction in (0.75, 0.2, 0.15)]
    for last_step in (5, 10):
        trainer = LinearTrainer(Budget(10))
        trainer.enable_resume(tmp_path / "a.resume", "key")
        for _ in trainer.iterate_steps(callbacks):
            if trainer.state.step == last_step:
                trainer.save_state()
                break
    assert callback_steps == [2, 2, 8] and len(trainer.state.losses) == 10


@pytest.mark.parametrize(("pause_seconds", "expected"), [(50, (51, 101)), (150, (10, 160))])
def test_trainer_deducts_pause_from_time_limit(pause_seconds, expected, monkeypatch):
    clock_seconds = 0
    monkeypatch.setattr(time, "monotonic", lambda: clock_seconds)
    trainer = LinearTrainer(Budget(max_seconds=100))
    for _ in trainer.iterate_steps():
        clock_seconds += 1
        if trainer.state.step == 10:
            with trainer.pause_schedule():
                clock_seconds += pause_seconds
        assert trainer.state.step < 100
    assert (trainer.state.step, clock_seconds) == expected


def test_trainer_rejects_non_finite_loss():
    trainer = LinearTrainer(Budget(1))
    torch.nn.init.constant_(trainer.network.bias, math.nan)
    with pytest.raises(InputError, match="--learning-rate"):
        trainer.fit()


def test_schedules_match_reference_values():
    schedule = PRESETS["paper"].schedule
    actual = [schedule.compute_learning_rate(step, 1000) for step in (0, 124, 250, 750)]
    assert actual == pytest.approx([2e-5, 0.0025, 0.005, 0.0026794], rel=1e-4)
    schedule = Schedule(1.0, 0, warmup_fraction=0.1)
    actual = [schedule.compute_learning_rate(step, 50) for step in (0, 4, 5, 30)]
    assert actual == pytest.approx([0.2, 1, 1, 0.53589], rel=1e-4)


def test_losses_match_reference_values():
    # The probabilities of the weighted pixels are 1/2 and 3/4, then 1/4 and 1/2.
    logits = torch.tensor([[0.0, math.log(3), 9.0], [-math.log(3), 0.0, -9.0]])
    labels = torch.tensor([[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]])
    weights = torch.tensor([[1.0, 1.0, 0.0], [1.0, 1.0, 0.0]])
    arguments = [tensor[:, None, None] for tensor in (logits, labels, weights)]
    entropies = [math.log(2), math.log(4), math.log(4 / 3), math.log(2)]
    focal_loss = np.dot(entropies, [0.25 / 4, 0.75 * 9 / 16, 0.75 / 16, 0.75 / 4]) / 4
    dice_loss = (1 - 2 / 3.25 + 1 - 1 / 1.75) / 2
    assert MaskLoss()(*arguments) == pytest.approx(0.2 * focal_loss + 0.8 * dice_loss)
    assert CROSS_ENTROPY_DICE_LOSS(*arguments) == pytest.approx(2 * np.mean(entropies) + 1 - 2 / 4)
