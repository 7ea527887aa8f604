// The active tool (draw, erase or pick a region), operated by mouse or keyboard.
import { emitEvent, GeometryType, getElement } from "./common.js";
import { map } from "./viewer.js";

const L = window.L;
export const ToolName = Object.freeze({ DRAW: "draw", ERASE: "erase", PICK: "pick" });
const DRAW_HANDLERS = {
  [GeometryType.LINES]: L.Draw.Polyline,
  [GeometryType.POLYGONS]: L.Draw.Polygon,
};
// Leaflet.draw treats every pointer event as a touch, and would add a vertex on each pan.
L.Draw.Polyline.prototype._onTouch = L.Util.falseFn;
const className = "leaflet-div-icon leaflet-editing-icon";
const icon = new L.DivIcon({ iconSize: [10, 10], className });
L.Edit.PolyVerticesEdit.mergeOptions({ icon, touchIcon: icon });

// On a shorter segment (in screen pixels), the midpoint marker would intercept vertex clicks.
const MIN_MIDPOINT_SEGMENT_LENGTH = 26;
const createMidpointMarker = L.Edit.PolyVerticesEdit.prototype._createMiddleMarker;
L.Edit.PolyVerticesEdit.prototype._createMiddleMarker = function (...markers) {
  const [start, end] = markers.map((marker) => map.latLngToLayerPoint(marker.getLatLng()));
  if (start.distanceTo(end) >= MIN_MIDPOINT_SEGMENT_LENGTH)
    createMidpointMarker.apply(this, markers);
};

export const activeTool = { name: null, hint: "", onComplete: null };
let drawHandler;

function activateTool(name, hint, onComplete) {
  drawHandler?.disable();
  drawHandler = null;
  Object.assign(activeTool, { name, hint, onComplete });
  document.body.classList.toggle("tool-active", name !== null);
  if (name) getElement("map").focus();
  emitEvent("tool");
}

export const deactivateTool = () => activateTool(null, "", null);
export const startPicking = (onComplete) =>
  activateTool(ToolName.PICK, "Click the centre of the new square. Esc cancels.", onComplete);

export function startDrawing(toolName, hint, geometryType, color, onComplete) {
  activateTool(toolName, hint, onComplete);
  const options = { icon, touchIcon: icon, showLength: false, shapeOptions: { color, weight: 3 } };
  drawHandler = new DRAW_HANDLERS[geometryType](map, options);
  drawHandler.enable();
}

const countVertices = () => drawHandler?._markers?.length ?? 0;

// Also called when a region is closed, so that a geometry in progress is saved.
export function completeGeometry() {
  const minVertexCount = drawHandler instanceof L.Draw.Polygon ? 3 : 2;
  if (countVertices() >= minVertexCount) drawHandler.completeShape();
}

// Returns false if there is no vertex to remove.
export function removeLastVertex() {
  if (!countVertices()) return false;
  if (countVertices() > 1) drawHandler.deleteLastVertex();
  else {
    drawHandler.disable();
    drawHandler.enable();
  }
  return true;
}

export function addPoint(latLng) {
  if (drawHandler) drawHandler.addVertex(latLng);
  else if (activeTool.name === ToolName.PICK) activeTool.onComplete([latLng.lng, latLng.lat]);
}

map.on("click", ({ latlng }) => activeTool.name === ToolName.PICK && addPoint(latlng));
map.on("draw:created", ({ layer }) => {
  const completedHandler = drawHandler;
  activeTool.onComplete(layer);
  setTimeout(() => completedHandler === drawHandler && drawHandler.enable());
});
// While a tool is active, an arrow key pans the map by 8 screen pixels, or by 40 with Shift.
const PAN_VECTORS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
getElement("map").addEventListener("keydown", (event) => {
  if (!activeTool.name || !PAN_VECTORS[event.key]) return;
  event.stopPropagation();
  event.preventDefault();
  document.body.classList.add("keyboard-input");
  const offset = L.point(PAN_VECTORS[event.key]).multiplyBy(event.shiftKey ? 40 : 8);
  map.panBy(offset, { animate: false });
});
