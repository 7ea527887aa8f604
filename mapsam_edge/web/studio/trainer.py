"""The entry point of the incremental training process."""

from mapsam_edge.project.project import Project
from mapsam_edge.training.events import IncrementalProgress
from mapsam_edge.training.incremental import run_incremental_training
from mapsam_edge.web.studio.worker import StatusReporter, TrainingState


def run_trainer(reporter: StatusReporter, project: Project) -> None:
    def report_state(progress: IncrementalProgress) -> None:
        state = TrainingState(progress.status)
        reporter.update_status(training_state=state, error_message=progress.error_message)

    run_incremental_training(project, report_state)
