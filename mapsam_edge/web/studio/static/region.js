// Renders the annotation regions and geometries of the open sheet, and edits the active region.
import * as common from "./common.js";
import * as tools from "./tools.js";
import * as viewer from "./viewer.js";

const { addListener, callApi, catchErrors, emitEvent, enqueueChange, formatCount } = common;
const { GeometryType, getElement, PredictionSource, refreshState, setText, store } = common;
const { activeTool, completeGeometry, deactivateTool, startDrawing, ToolName } = tools;
const { getPredictionSource, map, sheet, toLatLngBounds } = viewer;
const L = window.L;
const SUGGESTION_STYLE = { weight: 4, opacity: 1, dashArray: "6 8", fillOpacity: 0.1 };
const NO_LABELS = { regions: [], annotations: [] };
const labelLayer = L.layerGroup().addTo(map);
// `selection` is the feature name and the id of the selected annotation.
export const editorState = { regionId: null, featureName: null, selection: null };
let labels = NO_LABELS;
let suggestions = [];
let loadedRevision;
let isDraggingVertex = false;
let failedSaveCount = 0;

const getFeature = (featureName) => store.state.features.find(({ name }) => name === featureName);
const hasLineGeometry = (featureName) =>
  getFeature(featureName)?.geometry_type === GeometryType.LINES;
const getActiveRegion = () => labels.regions.find((row) => row.region_id === editorState.regionId);
const isInActiveRegion = ({ region_ids }) => region_ids.includes(editorState.regionId);
const getActiveAnnotations = () => labels.annotations.filter(isInActiveRegion);
const getRegionRoute = (suffix) => `${sheet.route}/regions/${editorState.regionId}${suffix}`;
const getRings = ({ type, coordinates }) => (type === "LineString" ? [coordinates] : coordinates);
const toGeometryInput = ({ feature, geometry }) => ({ feature, rings: getRings(geometry) });
const isSelected = ({ feature, id }) =>
  editorState.selection?.[0] === feature && editorState.selection[1] === id;

async function loadLabels() {
  const requestedRoute = sheet.route;
  const response = sheet.isOpen ? await callApi("GET", `${requestedRoute}/labels`) : NO_LABELS;
  if (requestedRoute !== sheet.route) return;
  labels = response;
  if (editorState.regionId !== null && !getActiveRegion()) closeRegion();
  else renderLabels();
}

// A function passed as `body` is evaluated when the request is sent.
function saveChange(method, routeSuffix, body, onSaved = () => {}) {
  const route = getRegionRoute(routeSuffix);
  return enqueueChange(async () => {
    setText("save-status", "Saving…");
    let isChangeSaved = false;
    try {
      onSaved(await callApi(method, route, typeof body === "function" ? body() : body));
      isChangeSaved = true;
    } finally {
      failedSaveCount += !isChangeSaved;
      setText("save-status", isChangeSaved ? "All changes saved" : "Not saved");
      await loadLabels();
      await refreshState();
    }
  });
}

function addGeometryLayer({ feature, geometry }, styleOverrides) {
  const { colour, line_width } = getFeature(feature);
  const lineStyle = { weight: Math.max(2, line_width * 2 ** map.getZoom()), opacity: 0.55 };
  const style = hasLineGeometry(feature) ? lineStyle : { weight: 2, opacity: 1, fillOpacity: 0.3 };
  const options = { color: colour, bubblingMouseEvents: false, interactive: !activeTool.name };
  const layer = L.GeoJSON.geometryToLayer(geometry, { ...options, ...style, ...styleOverrides });
  return layer.addTo(labelLayer);
}

function renderLabels() {
  if (isDraggingVertex || !store.state) return;
  labelLayer.clearLayers();
  viewer.clipOverlays(getActiveRegion()?.bounds);
  for (const region of labels.regions) renderRegion(region);
  for (const annotation of labels.annotations.filter(({ feature }) => getFeature(feature))) {
    const style = isInActiveRegion(annotation) ? { className: "editable" } : { interactive: false };
    const layer = addGeometryLayer(annotation, style);
    layer.on("click", () => setSelection([annotation.feature, annotation.id]));
    if (isSelected(annotation)) enableVertexEditing(annotation, layer);
  }
  for (const suggestion of suggestions.filter(({ feature }) => getFeature(feature))) {
    const layer = addGeometryLayer(suggestion, { ...SUGGESTION_STYLE, className: "suggestion" });
    layer.on("click", () => acceptSuggestions([suggestion]));
  }
  renderPanel();
}

function renderRegion({ region_id, bounds, is_completed }) {
  const dashArray = is_completed ? null : "5 5";
  const style = { color: "#1f5d63", weight: 2, fill: false, dashArray, className: "region" };
  const outline = L.rectangle(toLatLngBounds(bounds), style).addTo(labelLayer);
  if (region_id !== editorState.regionId) {
    const handleClick = () => activeTool.name || openRegion(sheet.id, sheet.page, region_id);
    outline.on("click", catchErrors(handleClick));
    return;
  }
  const sheetRing = L.rectangle(toLatLngBounds(sheet.bounds)).getLatLngs()[0];
  const maskStyle = { stroke: false, fillColor: "#faf8f3", fillOpacity: 0.5, interactive: false };
  L.polygon([sheetRing, outline.getLatLngs()[0]], maskStyle).addTo(labelLayer);
}

function enableVertexEditing(annotation, layer) {
  if (!["LineString", "Polygon"].includes(annotation.geometry.type)) return;
  layer.editing.enable();
  layer.on("editstart", () => {
    isDraggingVertex = true;
  });
  layer.on("edit", () => {
    isDraggingVertex = false;
    const { feature } = annotation;
    const rings = getRings(layer.toGeoJSON(2).geometry);
    // Evaluated lazily, because a pending request changes `annotation.id`.
    const buildBody = () => ({ add: [{ feature, rings, replaced_id: annotation.id }] });
    saveChange("POST", "/edit", buildBody, ([newId]) => {
      if (isSelected(annotation)) editorState.selection = [feature, newId];
      annotation.id = newId;
    });
  });
}

function getRegionHint(region) {
  if (region.is_completed) return "This square is finished. Any change here retrains the model.";
  const featureNames = store.state.features.map((feature) => feature.name).join(" and ");
  const isFirstLine = store.state.regions.length === 1 && hasLineGeometry(editorState.featureName);
  const widthHint = isFirstLine ? " Set Width to match the lines on the map." : "";
  return `Label all ${featureNames} in the square. Unlabelled pixels are background.${widthHint}`;
}

function renderPanel() {
  const region = getActiveRegion();
  getElement("region-panel").classList.toggle("inactive", !region);
  for (const id of ["regions-panel", "review-panel"])
    getElement(id).classList.toggle("inactive", !!region);
  emitEvent("region");
  if (!region) return;
  setText("region-hint", getRegionHint(region));
  getElement("suggestions").hidden = !suggestions.length;
  const countText = formatCount(suggestions.length, "suggestion");
  setText("suggestions-hint", `${countText} from the model, dashed. Click one to accept it.`);
  for (const toolName of [ToolName.DRAW, ToolName.ERASE])
    getElement(toolName).ariaPressed = `${activeTool.name === toolName}`;
  getElement("delete").disabled = !getActiveAnnotations().some(isSelected);
  getElement("undo").disabled = !region.can_undo && !activeTool.name;
  getElement("complete").disabled = suggestions.some(({ isSaving }) => !isSaving);
  getElement("complete").title = suggestions.length ? "First accept or reject the suggestions" : "";
  getElement("reopen").hidden = !region.is_completed;
  getElement("suggest").hidden =
    getPredictionSource() === PredictionSource.MODEL && !store.state.incremental_model;
}

// Returns false if the sheet cannot be opened or the region no longer exists.
export async function openRegion(sheetId, page, regionId) {
  closeRegion();
  if (!(await viewer.openSheet(sheetId, page))) return false;
  await loadLabels();
  editorState.regionId = regionId;
  if (!getActiveRegion()) return false;
  map.fitBounds(toLatLngBounds(getActiveRegion().bounds), { animate: false, padding: [50, 50] });
  // A correction always needs suggestions, as rejected suggestions are removed from the layer.
  const isCorrection = getPredictionSource() === PredictionSource.RESULTS;
  const needsSuggestions = isCorrection || !getActiveAnnotations().length;
  if (!getActiveRegion().is_completed && needsSuggestions) await loadSuggestions();
  if (!getActiveRegion()?.is_completed && !suggestions.length) startDrawTool();
  getElement("map").focus();
  renderLabels();
  return true;
}

export function closeRegion() {
  completeGeometry();
  editorState.regionId = null;
  suggestions = [];
  clearSelection();
}

export function createRegion(regionSize) {
  const addRegion = async (centre) => {
    deactivateTool();
    const body = { centre, size: regionSize };
    const { region_id } = await callApi("POST", `${sheet.route}/regions`, body);
    await refreshState();
    await openRegion(sheet.id, sheet.page, region_id);
  };
  tools.startPicking(catchErrors(addRegion));
}

async function loadSuggestions() {
  const requestedRoute = getRegionRoute(`/suggestions?source=${getPredictionSource()}`);
  const response = await callApi("GET", requestedRoute);
  if (requestedRoute.startsWith(getRegionRoute("/"))) suggestions = response;
}

async function acceptSuggestions(acceptedSuggestions) {
  const newSuggestions = acceptedSuggestions.filter(({ isSaving }) => !isSaving);
  if (!newSuggestions.length) return;
  for (const suggestion of newSuggestions) suggestion.isSaving = true;
  renderPanel();
  await saveChange("POST", "/edit", { add: newSuggestions.map(toGeometryInput) }, (newIds) => {
    suggestions = suggestions.filter((suggestion) => !newSuggestions.includes(suggestion));
    const hasOneItem = acceptedSuggestions.length === 1;
    editorState.selection = hasOneItem ? [acceptedSuggestions[0].feature, newIds[0]] : null;
  });
  for (const suggestion of newSuggestions) suggestion.isSaving = false;
}

function setSelection(selection) {
  editorState.selection = selection;
  isDraggingVertex = false;
  deactivateTool();
}

export const clearSelection = () => setSelection(null);

export function cycleSelection() {
  const annotations = getActiveAnnotations();
  const annotation = annotations[(annotations.findIndex(isSelected) + 1) % annotations.length];
  if (annotation) setSelection([annotation.feature, annotation.id]);
}

export function startDrawTool() {
  const feature = getFeature(editorState.featureName);
  if (!feature || !getActiveRegion()) return;
  editorState.selection = null;
  const targetText = hasLineGeometry(feature.name) ? "along the centreline" : "each vertex";
  const hint = `Click ${targetText}; Enter or a double click ends the geometry. Esc exits.`;
  startDrawing(ToolName.DRAW, hint, feature.geometry_type, feature.colour, (layer) => {
    const geometryInput = toGeometryInput({ feature: feature.name, ...layer.toGeoJSON(2) });
    saveChange("POST", "/edit", { add: [geometryInput] });
  });
}

function startEraseTool() {
  const hint = "Click around the area to erase, such as a courtyard; Enter closes the polygon.";
  startDrawing(ToolName.ERASE, hint, GeometryType.POLYGONS, "#26241f", (layer) => {
    const feature = editorState.featureName;
    saveChange("POST", "/erase", toGeometryInput({ feature, ...layer.toGeoJSON(2) }));
  });
}

// By button id
const CLICK_HANDLERS = {
  draw: () => (activeTool.name === ToolName.DRAW ? deactivateTool() : startDrawTool()),
  erase: () => (activeTool.name === ToolName.ERASE ? deactivateTool() : startEraseTool()),
  accept: () => acceptSuggestions(suggestions),
  reject: () => {
    suggestions = [];
    startDrawTool();
  },
  suggest: () => loadSuggestions().then(deactivateTool),
  delete: () => {
    const annotation = getActiveAnnotations().find(isSelected);
    return saveChange("POST", "/edit", () => ({ remove: [[annotation.feature, annotation.id]] }));
  },
  undo: () => tools.removeLastVertex() || saveChange("POST", "/undo"),
  complete: () => {
    const previousFailedSaveCount = failedSaveCount;
    completeGeometry();
    const throwIfSaveFailed = () => {
      if (failedSaveCount > previousFailedSaveCount)
        throw new Error("The square was not completed, because an edit failed to save; retry the edit.");
    };
    return saveChange("POST", "/complete", throwIfSaveFailed, closeRegion);
  },
  reopen: () => saveChange("POST", "/reopen"),
  discard: () => saveChange("DELETE", "", undefined, closeRegion),
  close: closeRegion,
};
for (const [id, handler] of Object.entries(CLICK_HANDLERS))
  getElement(id).onclick = catchErrors(handler);

addListener("tool", renderLabels);
addListener("sheet", () => {
  if (!sheet.isOpen) closeRegion();
  return loadLabels();
});
addListener("state", () => {
  if (loadedRevision === store.state.revision) return renderPanel();
  loadedRevision = store.state.revision;
  return loadLabels();
});
map.on("zoomend viewreset", renderLabels);
map.on("click", () => editorState.selection && !activeTool.name && clearSelection());
