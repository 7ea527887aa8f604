// The "Label" step: features, annotation regions, the incremental model and the sheet list.
import * as common from "./common.js";
import { editorState, openRegion, createRegion, startDrawTool } from "./region.js";
import { activeTool, ToolName } from "./tools.js";
import { hiddenFeatures, openSheet, sheet, updateOverlays } from "./viewer.js";

const { addListener, callApi, catchErrors, createElement, enqueueChange, formatCount } = common;
const { GeometryType, getElement, PaginatedList, refreshState, renderList, setText, store } =
  common;
// Mirrors `TrainingState` in worker.py.
const TrainingState = Object.freeze({
  STARTING: "starting",
  TRAINING: "training",
  IDLE: "idle",
  INVALID_LABELS: "invalid_labels",
  PAUSED: "paused",
  FAILED: "failed",
  UNAVAILABLE: "unavailable",
});
const RECOMMENDED_REGION_COUNT = 10;
const DEFAULT_REGION_SIZES = { [GeometryType.LINES]: 320, [GeometryType.POLYGONS]: 640 };
export const getRegionSize = () => Number(getElement("region-size").value);
export const sheetList = new PaginatedList("sheets", "sheets", renderSheets);
let featureCount;

function renderSheets() {
  const toListItem = (row) => ({ label: row.display_name, isCurrent: row.sheet_id === sheet.id });
  sheetList.renderRows(toListItem, (row) => openSheet(row.sheet_id, 1));
}

const sendChange = (method, route, body) =>
  enqueueChange(() => callApi(method, route, body).then(refreshState));

export function toggleOverlay(featureIndex) {
  const featureName = store.state.features[featureIndex]?.name;
  if (!hiddenFeatures.delete(featureName)) hiddenFeatures.add(featureName);
  updateOverlays();
  renderFeatures();
}

function renderFeatureRow({ name, geometry_type, line_width, colour, isActive, isVisible }, index) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.background = colour;
  const radioInput = createElement("input", { type: "radio", name: "feature", checked: isActive });
  radioInput.hidden = store.state.features.length === 1;
  radioInput.onchange = () => {
    editorState.featureName = name;
    if (activeTool.name === ToolName.DRAW) startDrawTool();
  };
  const widthInput = createElement("input", { type: "number", min: 1, max: 200 });
  widthInput.value = line_width;
  widthInput.onchange = () =>
    sendChange("PUT", "features", { name, geometry_type, line_width: Number(widthInput.value) });
  const widthLabel = createElement("label", { className: "inline" }, "Width ", widthInput, " px");
  widthLabel.title = "In pixels. Match the width of the lines on the map.";
  widthLabel.hidden = geometry_type !== GeometryType.LINES;
  const checkbox = createElement("input", { type: "checkbox", checked: isVisible });
  checkbox.onchange = () => toggleOverlay(index);
  const overlayLabel = createElement("label", { className: "inline" }, checkbox, "Show");
  overlayLabel.title = `Show the predictions (key ${index + 1})`;
  const removeButton = createElement("button", { type: "button", className: "secondary" }, "×");
  const query = new URLSearchParams({ feature_name: name });
  removeButton.onclick = () => sendChange("DELETE", `features?${query}`);
  Object.assign(removeButton, { ariaLabel: `Remove ${name}`, hidden: store.state.is_review });
  const nameLabel = createElement("label", { className: "name" }, radioInput, swatch, name);
  return [nameLabel, widthLabel, overlayLabel, removeButton];
}

function renderFeatures() {
  const { features, is_review } = store.state;
  if (!features.some(({ name }) => name === editorState.featureName))
    editorState.featureName = features[0]?.name;
  const rows = features.map((feature) => ({
    ...feature,
    isActive: feature.name === editorState.featureName,
    isVisible: !hiddenFeatures.has(feature.name),
  }));
  renderList("features", rows, renderFeatureRow);
  getElement("no-features").hidden = features.length > 0 || is_review;
  getElement("new-feature").hidden = is_review || store.step !== "label";
  if (features.length !== featureCount) {
    featureCount = features.length;
    getElement("new-feature").open = !featureCount;
    const regionSizes = features.map((feature) => DEFAULT_REGION_SIZES[feature.geometry_type]);
    getElement("region-size").value = Math.max(DEFAULT_REGION_SIZES.lines, ...regionSizes);
    if (featureCount && !is_review) prefetchCandidates();
  }
}

const prefetchCandidates = catchErrors(() =>
  callApi("POST", "proposals/prefetch", { size: getRegionSize() }),
);

function renderRegionChip(region, index) {
  const { sheet_id, page, region_id, display_name, is_completed, is_validation } = region;
  const onclick = catchErrors(async () => {
    const isRegionOpen = await openRegion(sheet_id, page, region_id);
    const isSheetUnreadable = !isRegionOpen && sheet.id === sheet_id && !sheet.isOpen;
    if (isSheetUnreadable && confirm(`${display_name} cannot be opened. Discard this square?`))
      await sendChange("DELETE", `sheets/${sheet_id}/${page}/regions/${region_id}`);
  });
  const completedText = is_validation ? "finished, and in the validation set" : "finished";
  const title = `${display_name}: ${is_completed ? completedText : "not finished"}`;
  const className = is_completed ? "completed" : "";
  return createElement("button", { type: "button", onclick, title, className }, `${index + 1}`);
}

function getRegionsHint({ features, regions }) {
  const completedCount = regions.filter((region) => region.is_completed).length;
  if (!features.length) return "Add a feature, then label it in a few small squares.";
  if (!completedCount)
    return "The model is trained on small squares that you label completely. Start with about ten.";
  const progressText = `${completedCount} of ${formatCount(regions.length, "square")} finished.`;
  return completedCount < RECOMMENDED_REGION_COUNT
    ? `${progressText} Start with about ten.`
    : `${progressText} Once the predictions are correct, continue with Run.`;
}

function formatTrainerStatus({ trainer, incremental_model: model }) {
  switch (trainer.state) {
    case TrainingState.UNAVAILABLE:
      return 'Training requires pip install ".[studio]". Your labels are still saved.';
    case TrainingState.PAUSED:
      return "Training is paused while a task of the Run step is running.";
    case TrainingState.INVALID_LABELS:
    case TrainingState.FAILED:
      return trainer.error_message;
  }
  const isTraining = trainer.state === TrainingState.TRAINING;
  if (!model) {
    return isTraining
      ? "Training. The first prediction takes about 15 seconds."
      : "Training starts once a finished square contains a feature.";
  }
  const regionCountText = formatCount(model.train_region_count, "square");
  const suffix = model.scores.length ? "" : " A score follows once there is a validation square.";
  return `${isTraining ? "Training" : "Trained"} on ${regionCountText}.${suffix}`;
}

addListener("state", () => {
  const { state } = store;
  renderFeatures();
  setText("regions-hint", getRegionsHint(state));
  for (const id of ["propose", "pick"]) getElement(id).disabled = !state.features.length;
  renderList("regions", state.regions, renderRegionChip);
  setText("trainer-status", formatTrainerStatus(state));
  const { scores = [], validation_region_count: regionCount } = state.incremental_model ?? {};
  const formatScore = (score) => `In ${formatCount(regionCount, "validation square")}, ${score}.`;
  renderList("scores", scores.map(formatScore));
});
addListener("sheet", renderSheets);

getElement("feature-form").onsubmit = (event) => {
  event.preventDefault();
  const featureName = getElement("feature-name").value;
  const geometry_type = new FormData(event.target).get("geometry-type");
  enqueueChange(async () => {
    await callApi("PUT", "features", { name: featureName, geometry_type });
    editorState.featureName = featureName.trim();
    event.target.reset();
    await refreshState();
    getElement("propose").focus();
  });
};
getElement("region-size").onchange = prefetchCandidates;
getElement("pick").onclick = () => sheet.isOpen && createRegion(getRegionSize());
let isProposing = false;
getElement("propose").onclick = catchErrors(async () => {
  if (isProposing) return;
  isProposing = true;
  setText("map-status", "Searching for the most informative square…");
  try {
    const proposal = callApi("POST", "proposals", { size: getRegionSize() });
    const { sheet_id, page, region_id } = await proposal.finally(() => setText("map-status", ""));
    await refreshState();
    await openRegion(sheet_id, page, region_id);
  } finally {
    isProposing = false;
  }
});
