import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mapsam_edge.models.precision_recall import TolerantPrecisionRecall
from mapsam_edge.training.events import IncrementalProgress, IncrementalStatus, ValidationSource
from mapsam_edge.web.studio import trainer
from mapsam_edge.web.studio.session import PredictionSource
from mapsam_edge.web.studio.tasks import run_train_task
from mapsam_edge.web.studio.worker import (
    StatusReporter,
    TrainingState,
    Worker,
    WorkerState,
    WorkerStatus,
)
from mapsam_runtime.model import GeometryType
from tests.helpers import wait_until


def start_worker(function_name, *args):
    return Worker("test", f"tests.web.studio.worker_targets:{function_name}", *args)


def test_worker_publishes_status_of_completed_function():
    worker = start_worker("report_all_fields", "summary")
    wait_until(lambda: not worker.is_running)
    assert worker.status == WorkerStatus(
        "test",
        WorkerState.COMPLETED,
        status_message="Working",
        progress_fraction=0.5,
        messages=("summary",),
        log_lines=("first", "second"),
    )


@pytest.mark.parametrize(
    ("function_name", "expected_text"), [("raise_error", "invalid value"), ("exit_process", "7")]
)
def test_worker_reports_exception_or_crash_as_failure(function_name, expected_text):
    worker = start_worker(function_name)
    wait_until(lambda: not worker.is_running)
    assert worker.status.state is WorkerState.FAILED
    assert expected_text in worker.status.error_message


def test_worker_reports_cancellation():
    worker = start_worker("sleep_until_cancelled")
    wait_until(lambda: worker.status.progress_fraction)
    worker.stop_process()
    assert (worker.status.state, worker.status.error_message) == (WorkerState.CANCELLED, "")


@pytest.mark.parametrize("failed_features", [[], ["roads"]])
def test_train_task_reports_scores_and_warns_on_failed_quality_gate(failed_features, monkeypatch):
    score = TolerantPrecisionRecall(0.9, 0.3)
    result = SimpleNamespace(
        agreements={"roads": score},
        advice="advice",
        validation_source=ValidationSource.INCREMENTAL_MODEL,
        quality_gate=SimpleNamespace(failed_features=failed_features),
    )
    monkeypatch.setattr("mapsam_edge.training.incremental.train_final_model", lambda *_: result)
    connection = Mock()
    run_train_task(StatusReporter(connection, WorkerStatus("train")), None, 1)
    (status,) = connection.send.call_args.args
    assert score.format_summary("roads") in status.messages[0] and status.messages[1] == "advice"
    assert ("roads" in status.warning) == bool(status.warning) == bool(failed_features)


@pytest.mark.parametrize("enum_class", [GeometryType, TrainingState, PredictionSource, WorkerState])
def test_javascript_enum_matches_python_enum(enum_class):
    script_paths = Path(trainer.__file__).with_name("static").glob("*.js")
    source = "".join(path.read_text("utf-8") for path in script_paths)
    (enum_body,) = re.findall(
        rf"const {enum_class.__name__} = Object\.freeze\(\{{(.*?)\}}", source, re.S
    )
    actual = dict(re.findall(r'(\w+): "(\w+)"', enum_body))
    assert actual == {member.name: member.value for member in enum_class}


@pytest.mark.parametrize("incremental_status", IncrementalStatus)
def test_trainer_reports_typed_state(incremental_status, monkeypatch):
    progress, connection = IncrementalProgress(incremental_status, 0, "message"), Mock()
    monkeypatch.setattr(trainer, "run_incremental_training", lambda _, callback: callback(progress))
    trainer.run_trainer(StatusReporter(connection, WorkerStatus("trainer")), None)
    (status,) = connection.send.call_args.args
    assert status.training_state is TrainingState[incremental_status.name]
    assert (status.state, status.error_message) == (WorkerState.RUNNING, "message")
