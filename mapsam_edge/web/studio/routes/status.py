"""Routes for the state that the client polls, the tasks and their downloads."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from mapsam_edge.common.qgis_styles import get_feature_colour
from mapsam_edge.web.studio.routes.dependencies import JsonObject, Session
from mapsam_edge.web.studio.session import TaskName
from mapsam_edge.web.studio.worker import TrainingState, WorkerState
from mapsam_runtime.bundle import MANIFEST_FILENAME
from mapsam_runtime.errors import InputError

router = APIRouter()


class TaskInput(BaseModel):
    minutes: Annotated[float, Field(gt=0, le=600)] = 3  # The time budget of the train task


@router.get("/state")
def get_state(session: Session) -> JsonObject:
    session.ensure_trainer()
    project, revision = session.project, session.store.revision
    snapshot = session.store.read_snapshot()
    return {
        "project_name": project.directory.name,
        "project_directory": str(project.directory),
        "is_review": session.is_review,
        "can_train": session.can_train,
        "revision": revision,
        "validation_errors": snapshot.errors,
        "features": [
            msgspec.structs.asdict(feature) | {"colour": f"rgb{get_feature_colour(index)}"}
            for index, feature in enumerate(snapshot.features)
        ],
        "regions": [
            {
                "sheet_id": session.sheet_index.get_sheet_id(region.page.relative_path),
                "page": region.page.page_number,
                "region_id": region.fid,
                "display_name": region.page.name,
                "is_completed": region.is_completed_for(snapshot.features),
                "is_validation": region.is_validation,
            }
            for region in snapshot.regions
        ],
        "trainer": _describe_trainer(session),
        "incremental_model": _describe_incremental_model(session),
        "task": session.task and msgspec.structs.asdict(session.task.status),
        "modified_times": {
            "model": _get_modified_time(project.model_path / MANIFEST_FILENAME),
            "layers": _get_modified_time(project.layers_path),
            "by_sheet": _get_modified_time(project.ungeoreferenced_layers_path),
            "labels": _get_modified_time(project.labels_path),
        },
    }


def _describe_trainer(session: Session) -> JsonObject:
    if (trainer := session.trainer) is None:
        return {"state": TrainingState.PAUSED if session.can_train else TrainingState.UNAVAILABLE}
    has_failed = (status := trainer.status).state is WorkerState.FAILED
    state = TrainingState.FAILED if has_failed else status.training_state
    return {"state": state, "error_message": status.error_message}


def _describe_incremental_model(session: Session) -> JsonObject | None:
    if (model := session.load_live_model()) is None:
        return None
    return {
        "version": model.version,
        "train_region_count": model.metadata.region_count,
        "validation_region_count": model.metadata.validation_region_count,
        "scores": [score.format_summary(name) for name, score in model.metadata.scores.items()],
    }


def _get_modified_time(path: Path) -> float | None:
    return path.stat().st_mtime if path.exists() else None


@router.post("/tasks/{task_name}")
def start_task(session: Session, task_name: TaskName, body: TaskInput) -> None:
    session.start_task(task_name, *([body.minutes] if task_name is TaskName.TRAIN else []))


@router.delete("/tasks")
def cancel_task(session: Session) -> None:
    if session.task and session.task.is_running:
        session.task.stop_process()


@router.get("/downloads/{download_name}")
def download_layers(session: Session, download_name: Literal["layers", "by_sheet"]) -> FileResponse:
    project = session.project
    path = project.layers_path if download_name == "layers" else project.ungeoreferenced_layers_path
    if not path.exists():
        raise InputError("the file does not exist; run the merge task first.", path=path.name)
    return FileResponse(path, filename=path.name)
