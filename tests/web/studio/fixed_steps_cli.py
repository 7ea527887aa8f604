"""The CLI with a deterministic studio: seeded proposals, and step budgets (no time budgets)."""

import pkgutil
from functools import partial, partialmethod
from unittest.mock import patch

from mapsam_edge.web.studio.worker import Worker

INCREMENTAL_STEP_COUNT, FINAL_STEP_COUNT = 60, 20


def run_fixed_steps(reporter, entry_point, *args):
    """Call `entry_point` in a worker process. The final model fine-tunes the incremental model."""
    from mapsam_edge.training import incremental
    from mapsam_edge.training.presets import Budget

    trainer_class, train_model = incremental.IncrementalTrainer, incremental.train_final_model
    budgets = [Budget(INCREMENTAL_STEP_COUNT)]
    trainer_class.train_rounds = partialmethod(trainer_class.train_rounds, budgets=budgets)

    def train_final_model(project, minutes, *callbacks):
        return train_model(project, None, *callbacks, steps=FINAL_STEP_COUNT)

    with patch.multiple(incremental, MIN_REUSED_STEPS=0, train_final_model=train_final_model):
        pkgutil.resolve_name(entry_point)(reporter, *args)


def create_worker(task_name, entry_point, *args):
    if task_name in ("trainer", "train"):
        return Worker(task_name, "__main__:run_fixed_steps", entry_point, *args)
    return Worker(task_name, entry_point, *args)


if __name__ == "__main__":
    from mapsam_edge.cli import main
    from mapsam_edge.web.studio import session

    create_sampler = partial(session.ActiveLearningSampler, seed=0)
    with patch.multiple(session, Worker=create_worker, ActiveLearningSampler=create_sampler):
        main()
