// Entry point: polls the server state, switches between steps and dispatches keyboard shortcuts.
import * as common from "./common.js";
import { sheetList, toggleOverlay } from "./label.js";
import { clearSelection, closeRegion, cycleSelection, editorState, openRegion } from "./region.js";
import { clearHighlight, startReview } from "./review.js";
import "./run.js";
import { activeTool, addPoint, completeGeometry, removeLastVertex } from "./tools.js";
import { isBelowLiveZoom, map, openSheet, sheet } from "./viewer.js";

const { addListener, catchErrors, createElement, emitEvent, getElement, setText, store } = common;
const STEPS = ["label", "run", "review"];
const POLL_INTERVAL_MS = 700;

async function switchStep(step) {
  closeRegion();
  clearHighlight();
  store.step = step;
  for (const tabStep of STEPS) getElement(`${tabStep}-tab`).ariaCurrent = `${tabStep === step}`;
  for (const section of document.querySelectorAll("[data-steps]"))
    section.hidden = !section.dataset.steps.includes(step);
  emitEvent("state");
  if (step === "review") await startReview();
}

function getHint() {
  if (activeTool.hint) return activeTool.hint;
  if (editorState.selection)
    return "Drag a vertex to move it, or a midpoint to add one. Click a vertex to remove it.";
  const hasLiveOverlay = store.step === "label" && store.state.incremental_model && sheet.isOpen;
  return hasLiveOverlay && isBelowLiveZoom() ? "Zoom in to see the model's predictions." : "";
}

// The URL fragment stores the step, sheet and region, so that a reload restores them.
function updateUrlFragment() {
  const parameters = { step: store.step, sheet: sheet.id, page: sheet.page };
  const fragment = `#${new URLSearchParams({ ...parameters, region: editorState.regionId })}`;
  if (sheet.isOpen && location.hash !== fragment) history.replaceState(null, "", fragment);
}

const MAP_SHORTCUTS = {
  " ": () => addPoint(map.getCenter()),
  Enter: completeGeometry,
  Backspace: () => removeLastVertex() || getElement("delete").click(),
};
const GLOBAL_SHORTCUTS = {
  Escape: clearSelection,
  s: cycleSelection,
  o: () => document.body.classList.toggle("scan-only"),
};

function findShortcutAction(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isTyping = event.target.matches("input:not([type=radio], [type=checkbox]), select");
  const hasModifier = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  if (isTyping || hasModifier || getElement("shortcuts-dialog").open) return;
  if (key in MAP_SHORTCUTS)
    return !event.target.closest("button, a, input, summary") && MAP_SHORTCUTS[key];
  if (/^[1-9]$/.test(key)) return () => toggleOverlay(key - 1);
  const buttons = [...document.querySelectorAll("[data-key]")];
  const target = buttons.find((button) => button.dataset.key === key && button.checkVisibility());
  return target ? () => target.click() : GLOBAL_SHORTCUTS[key];
}

// Pan and zoom keys are forwarded to the map unless a form control or a dialog has the focus.
const NAVIGATION_KEY_PATTERN = /^(Arrow.*|[-+=])$/;
function forwardNavigationKey(event) {
  const hasKeyHandler = event.target.closest("#map, input, select, dialog");
  if (!NAVIGATION_KEY_PATTERN.test(event.key) || hasKeyHandler || event.ctrlKey || event.metaKey)
    return;
  getElement("map").focus();
  getElement("map").dispatchEvent(new KeyboardEvent("keydown", event));
  event.preventDefault();
}

document.onkeydown = (event) => {
  forwardNavigationKey(event);
  const action = findShortcutAction(event);
  if (!action) return;
  event.preventDefault();
  catchErrors(action)();
};
document.onmousedown = () => document.body.classList.remove("keyboard-input");

for (const button of document.querySelectorAll("[data-key]")) {
  button.ariaKeyShortcuts = button.dataset.key;
  const keyLabel = button.dataset.key.slice(0, 3).replace(/^./, (letter) => letter.toUpperCase());
  button.append(createElement("kbd", { ariaHidden: "true" }, keyLabel));
}
for (const step of STEPS) getElement(`${step}-tab`).onclick = catchErrors(() => switchStep(step));
getElement("help").onclick = () => getElement("shortcuts-dialog").showModal();
addListener("region", () => setText("hint", getHint()));
addListener("region", updateUrlFragment);
addListener("state", () => {
  document.title = getElement("project-name").textContent = store.state.project_name;
  setText("project-directory", `Project directory: ${store.state.project_directory}`);
  getElement("label-tab").hidden = store.state.is_review;
  setText("error-banner", store.state.validation_errors.join("\n"));
});

async function restoreView() {
  const fragment = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const defaultStep = store.state.is_review ? "review" : "label";
  await switchStep(STEPS.includes(fragment.step) ? fragment.step : defaultStep);
  await sheetList.loadRows();
  const [id, page, regionId] = [fragment.sheet, Number(fragment.page), Number(fragment.region)];
  if (id && (await (regionId ? openRegion(id, page, regionId) : openSheet(id, page)))) return;
  if (!sheet.id && sheetList.rows.length) await openSheet(sheetList.rows[0].sheet_id, 1);
}

async function pollState() {
  try {
    await common.refreshState();
    if (!store.step) catchErrors(restoreView)();
  } catch (error) {
    setText("error-banner", error.message);
  }
  setTimeout(pollState, POLL_INTERVAL_MS);
}

setText("map-status", "Starting…");
pollState();
