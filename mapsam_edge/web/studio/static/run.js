// The "Run" step: the train, infer and merge tasks, and their downloads.
import * as common from "./common.js";

const { callApi, catchErrors, getElement, refreshState, renderList, setText, store } = common;
// Mirrors `WorkerState` in worker.py.
const WorkerState = Object.freeze({
  RUNNING: "running",
  COMPLETED: "completed",
  FAILED: "failed",
  CANCELLED: "cancelled",
});
// The titles of each task while it is running, and when it has completed
const TASK_TITLES = {
  train: ["Training the model", "The model is ready. Next, process the collection."],
  infer: ["Processing the sheets", "The sheets are processed. Next, review or merge them."],
  merge: ["Merging the layers", "The layers are ready. Open them in QGIS."],
};
const formatTimestamp = (unixTime) =>
  new Date(1000 * unixTime).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
let isDownloadPending = false;
let renderedTaskKey;

function formatRemainingTime(remainingSeconds) {
  if (remainingSeconds === null) return "";
  if (remainingSeconds < 50) return ": less than a minute left";
  return `: about ${common.formatCount(Math.round(remainingSeconds / 60), "minute")} left`;
}

function renderTask({ task_name: taskName, state, messages, log_lines, warning, ...task }) {
  const [runningTitle, completedTitle] = TASK_TITLES[taskName];
  const cancelledText = taskName === "infer" ? "The next run resumes." : "No file was replaced.";
  const titles = {
    [WorkerState.RUNNING]: runningTitle + formatRemainingTime(task.remaining_seconds),
    [WorkerState.COMPLETED]: warning || completedTitle,
    [WorkerState.FAILED]: "The task failed.",
    [WorkerState.CANCELLED]: `Stopped. ${cancelledText}`,
  };
  const [isRunning, hasFailed] = [state === WorkerState.RUNNING, state === WorkerState.FAILED];
  const [panel, stepElement] = [getElement("task"), getElement(`${taskName}-step`)];
  if (panel.parentElement !== stepElement) stepElement.append(panel);
  setText("task-title", titles[state]);
  setText("task-status", isRunning ? task.status_message : "");
  panel.classList.toggle("error", hasFailed || Boolean(warning));
  getElement("task-progress").value = task.progress_fraction;
  getElement("task-progress").hidden = getElement("stop").hidden = !isRunning;
  renderList("task-messages", isRunning ? [] : hasFailed ? [task.error_message] : messages);
  getElement("task-details-panel").hidden = isRunning || !log_lines.length;
  renderList("task-details", log_lines);
  if (renderedTaskKey !== taskName + state) panel.scrollIntoView({ block: "nearest" });
  renderedTaskKey = taskName + state;
}

common.addListener("state", () => {
  const { task, modified_times: mtimes, regions, is_review, can_train } = store.state;
  const isRunning = task?.state === WorkerState.RUNNING;
  const hasLabels = regions.some((region) => region.is_completed);
  const formatMtime = (mtime) =>
    `Created on ${formatTimestamp(mtime)}${mtimes.labels > mtime ? "; the labels are newer" : ""}.`;
  getElement("train-step").hidden = getElement("infer-step").hidden = is_review;
  getElement("train").disabled = isRunning || !hasLabels || !can_train;
  getElement("infer").disabled = isRunning || !mtimes.model;
  getElement("merge").disabled = isRunning || !(mtimes.model || is_review);
  const noModelText = hasLabels ? "" : "First finish some squares under Label.";
  setText("model-status", mtimes.model ? formatMtime(mtimes.model) : noModelText);
  for (const linkId of ["layers", "by_sheet"]) getElement(linkId).hidden = !mtimes[linkId];
  const layersTime = mtimes.layers || mtimes.by_sheet;
  setText("layers-status", layersTime ? formatMtime(layersTime) : "");
  getElement("task").hidden = !task;
  if (task) renderTask(task);
  if (isDownloadPending && task?.task_name === "merge" && !isRunning) {
    isDownloadPending = false;
    const link = getElement(mtimes.layers ? "layers" : "by_sheet");
    if (task.state === WorkerState.COMPLETED) link.click();
  }
});

for (const taskName of Object.keys(TASK_TITLES)) {
  getElement(taskName).onclick = catchErrors(async () => {
    await callApi("POST", `tasks/${taskName}`, { minutes: Number(getElement("minutes").value) });
    await refreshState();
    isDownloadPending = taskName === "merge";
  });
}
getElement("stop").onclick = catchErrors(() => callApi("DELETE", "tasks").then(refreshState));
