// The sheet and its overlays. One map unit is one sheet pixel, and y increases downwards.
import * as common from "./common.js";

const { addListener, callApi, emitEvent, getElement, PredictionSource, setText, store } = common;
const L = window.L;
const TILE_SIZE = 512;
const MIN_LIVE_ZOOM = -2; // The negative of MAX_LIVE_ZOOM_LEVEL in live_prediction.py
const ZOOM_RANGE = { minZoom: -10, maxZoom: 4 };
// A browser allows six connections per host, which slow overlay requests must not exhaust.
const MAX_OVERLAY_REQUEST_COUNT = 2;
export const map = L.map("map", {
  crs: L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) }),
  ...ZOOM_RANGE,
  zoomSnap: 0.25,
  attributionControl: false,
  doubleClickZoom: false,
  fadeAnimation: false,
}).setView([0, 0], 0);

const predictionPane = map.createPane("prediction");
predictionPane.style.zIndex = 300; // Above the scan and below the annotations

// Hides the overlays inside `bounds`, where they could be mistaken for the user's annotations.
export function clipOverlays(bounds) {
  if (!bounds) return predictionPane.style.removeProperty("clip-path");
  const [left, top, right, bottom] = bounds;
  const topLeft = map.latLngToLayerPoint([top, left]);
  const bottomRight = map.latLngToLayerPoint([bottom, right]);
  const outerRing = "M-999999 -999999H999999V999999H-999999Z";
  const innerRing = `M${topLeft.x} ${topLeft.y}H${bottomRight.x}V${bottomRight.y}H${topLeft.x}Z`;
  predictionPane.style.clipPath = `path(evenodd, "${outerRing}${innerRing}")`;
}

export const sheet = { id: null, page: 1, route: null, isOpen: false };
export const hiddenFeatures = new Set(); // Names of the features whose overlays are disabled
export const toLatLngBounds = ([left, top, right, bottom]) =>
  L.latLngBounds([top, left], [bottom, right]);
export const getPredictionSource = () =>
  store.step === "label" ? PredictionSource.MODEL : PredictionSource.RESULTS;

let scanLayer;
let latestRequestId = 0;
const overlayLayers = new Map();
const tileQueue = [];
let activeRequestCount = 0;

function processTileQueue() {
  while (activeRequestCount < MAX_OVERLAY_REQUEST_COUNT && tileQueue.length) {
    const { canvas, url, onLoaded } = tileQueue.shift();
    if (!canvas.isConnected) continue;
    activeRequestCount += 1;
    const image = Object.assign(new Image(), { src: url });
    image
      .decode()
      .then(() => canvas.getContext("2d").drawImage(image, 0, 0), console.debug)
      .finally(() => {
        activeRequestCount -= 1;
        onLoaded();
        processTileQueue();
      });
  }
}

const OverlayLayer = L.GridLayer.extend({
  createTile(coords, onLoaded) {
    const canvas = common.createElement("canvas", { width: TILE_SIZE, height: TILE_SIZE });
    canvas.getContext("2d").globalCompositeOperation = "copy";
    this.enqueueTile(canvas, coords, () => onLoaded(null, canvas));
    return canvas;
  },
  enqueueTile(canvas, { x, y, z }, onLoaded = () => {}) {
    const query = new URLSearchParams({ ...this.options.query, version: this.version });
    const url = `api/${this.options.route}/overlay/${-z}/${x}/${y}?${query}`;
    if (!tileQueue.some((tile) => tile.canvas === canvas))
      tileQueue.push({ canvas, url, onLoaded });
    setTimeout(processTileQueue);
  },
  // Each canvas keeps its content until the new image has loaded, which prevents flicker.
  setVersion(version) {
    if (version === this.version) return;
    this.version = version;
    for (const { el, coords } of Object.values(this._tiles ?? {})) this.enqueueTile(el, coords);
  },
});

function getGridOptions() {
  const zoomOptions = { ...ZOOM_RANGE, minNativeZoom: -sheet.max_zoom_level, maxNativeZoom: 0 };
  const bounds = toLatLngBounds(sheet.bounds);
  return { ...zoomOptions, bounds, tileSize: TILE_SIZE, updateWhenZooming: false };
}

// Returns false if the sheet cannot be opened, or if a subsequent call superseded this call.
export async function openSheet(sheetId, page, { refresh = false } = {}) {
  const isSheetOpen = sheet.id === sheetId && sheet.page === page && sheet.isOpen;
  if (isSheetOpen && !refresh) return true;
  const requestId = ++latestRequestId;
  const route = `sheets/${sheetId}/${page}`;
  if (!isSheetOpen) closeSheet("Opening the sheet…");
  Object.assign(sheet, { id: sheetId, page, route });
  let metadata = { decoded_fraction: 0 };
  try {
    while (metadata.decoded_fraction < 1) {
      metadata = await callApi("GET", `${route}?source=${getPredictionSource()}`);
      if (requestId !== latestRequestId) return false;
      const progressText = `Opening the sheet… ${Math.round(100 * metadata.decoded_fraction)}%`;
      setText("map-status", metadata.decoded_fraction < 1 ? progressText : "");
    }
  } catch (error) {
    if (requestId === latestRequestId) closeSheet(error.message);
    return false;
  }
  Object.assign(sheet, metadata, { isOpen: true });
  if (!isSheetOpen) {
    fitView(sheet.bounds);
    const urlTemplate = `api/${route}/tiles/{zoomLevel}/{x}/{y}?version=${sheet.version}`;
    const options = { ...getGridOptions(), zoomLevel: ({ z }) => -z, keepBuffer: 3 };
    scanLayer = L.tileLayer(urlTemplate, options).addTo(map);
  }
  getElement("caption").hidden = false;
  getElement("sheet-name").textContent = sheet.display_name;
  getElement("page-selector").hidden = sheet.page_count === 1;
  Object.assign(getElement("page"), { value: page, max: sheet.page_count });
  emitEvent("sheet");
  return true;
}

export const fitView = (bounds) =>
  map.fitBounds(toLatLngBounds(bounds), { animate: false, padding: [12, 12], maxZoom: 1 });

function closeSheet(statusMessage) {
  scanLayer?.remove();
  sheet.isOpen = false;
  getElement("caption").hidden = true;
  setText("map-status", statusMessage);
  emitEvent("sheet");
}

export const isBelowLiveZoom = () =>
  Math.max(Math.round(map.getZoom()), -sheet.max_zoom_level) < MIN_LIVE_ZOOM;

// Returns a falsy value if the feature has no overlay.
function getOverlayVersion(featureName) {
  if (getPredictionSource() === PredictionSource.MODEL)
    return !isBelowLiveZoom() && store.state.incremental_model?.version;
  const versions = sheet.result_versions;
  return Object.hasOwn(versions, featureName) && versions[featureName] + store.state.revision;
}

export function updateOverlays() {
  const [source, staleKeys] = [getPredictionSource(), new Set(overlayLayers.keys())];
  for (const { name, colour, geometry_type } of sheet.isOpen ? store.state.features : []) {
    const [key, version] = [[sheet.route, source, name, colour].join("/"), getOverlayVersion(name)];
    if (!version || hiddenFeatures.has(name)) continue;
    const options = { ...getGridOptions(), route: sheet.route, query: { feature: name, source } };
    Object.assign(options, { className: `prediction ${geometry_type}`, pane: "prediction" });
    if (!staleKeys.delete(key)) overlayLayers.set(key, new OverlayLayer(options));
    overlayLayers.get(key).setVersion(version);
    overlayLayers.get(key).addTo(map);
  }
  for (const key of staleKeys) {
    overlayLayers.get(key).remove();
    overlayLayers.delete(key);
  }
}

addListener("state", updateOverlays);
addListener("sheet", updateOverlays);
map.on("zoomend", updateOverlays);
getElement("page").onchange = common.catchErrors(() =>
  openSheet(sheet.id, Number(getElement("page").value)),
);
