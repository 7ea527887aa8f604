// The "Review" step: results by review priority, their uncertain windows and review statuses.
import * as common from "./common.js";
import { getRegionSize } from "./label.js";
import { editorState, createRegion } from "./region.js";
import { fitView, map, openSheet, sheet, toLatLngBounds } from "./viewer.js";

const { addListener, callApi, catchErrors, formatCount, getElement, renderList, setText } = common;
const resultList = new common.PaginatedList("results", "review", renderResults);
const highlightLayer = window.L.layerGroup().addTo(map);
// The white stroke keeps the dashed stroke visible on a dark sheet.
const HIGHLIGHT_STYLES = [
  { color: "#fff", weight: 6, fill: false, interactive: false },
  { color: "#26241f", weight: 2, fill: false, interactive: false, dashArray: "8 6" },
];
const REVIEW_STATUSES = ["good", "wrong"]; // Stored values, and the ids of their buttons
let windowIndex = -1;

const isCurrentRow = ({ sheet_id, page, feature }) =>
  sheet_id === sheet.id && page === sheet.page && feature === editorState.featureName;
const getCurrentRow = () => resultList.rows.find(isCurrentRow);

function renderResults() {
  const { total_count, reviewed_count, incomplete } = resultList.response;
  const emptyText = resultList.searchInput.value
    ? "No sheet name matches the search."
    : "There are no results yet. Create them under Run.";
  const totalText = `of ${formatCount(total_count, "result")} reviewed, sorted by review priority.`;
  const progressText = `${reviewed_count.toLocaleString("en")} ${totalText}`;
  setText("results-hint", total_count ? progressText : emptyText);
  getElement("incomplete-results").hidden = !incomplete.total_count;
  setText("incomplete-count", `${formatCount(incomplete.total_count, "sheet")} not completed`);
  renderList("incomplete-messages", incomplete.messages);
  const currentRow = getCurrentRow();
  const hasMultipleFeatures = new Set(resultList.rows.map((row) => row.feature)).size > 1;
  const toListItem = (row) => ({
    label: hasMultipleFeatures ? `${row.display_name}: ${row.feature}` : row.display_name,
    badge: row.review_status,
    isCurrent: row === currentRow,
  });
  resultList.renderRows(toListItem, openResult);
  getElement("review-panel").classList.toggle("empty", !currentRow);
  setText("review-message", currentRow?.message ? `${currentRow.message}.` : "");
  for (const status of REVIEW_STATUSES)
    getElement(status).ariaPressed = `${currentRow?.review_status === status}`;
}

export const clearHighlight = () => highlightLayer.clearLayers();

async function openResult(row) {
  editorState.featureName = row.feature;
  windowIndex = -1;
  clearHighlight();
  if (await openSheet(row.sheet_id, row.page, { refresh: true })) fitView(sheet.bounds);
}

export async function startReview() {
  setText("results-hint", "Reading the results…");
  await resultList.loadRows({ refresh: true });
  const { rows } = resultList;
  if (rows.length) await openResult(rows.find((row) => !row.review_status) ?? rows[0]);
}

async function openNextResult() {
  const index = resultList.rows.indexOf(getCurrentRow()) + 1;
  if (index === resultList.rows.length && resultList.hasNextPage) await resultList.loadNextPage();
  if (index < resultList.rows.length) await openResult(resultList.rows[index]);
  else setText("review-message", "There are no more results. Download the layers under Run.");
}

async function toggleReviewStatus(status) {
  const row = getCurrentRow();
  const review_status = row.review_status === status ? null : status;
  await callApi("PUT", `${sheet.route}/review-status`, { feature: row.feature, review_status });
  resultList.response.reviewed_count += Boolean(review_status) - Boolean(row.review_status);
  row.review_status = review_status;
  renderResults();
  if (review_status) await openNextResult();
}

async function showNextUncertainWindow() {
  const query = new URLSearchParams({ feature: editorState.featureName });
  const windows = await callApi("GET", `${sheet.route}/uncertain-windows?${query}`);
  windowIndex = windows.findIndex(({ is_labelled }, index) => index > windowIndex && !is_labelled);
  const bounds = windows[windowIndex]?.bounds;
  const unlabelledWindows = windows.filter(({ is_labelled }) => !is_labelled);
  clearHighlight();
  for (const style of bounds ? HIGHLIGHT_STYLES : [])
    window.L.rectangle(toLatLngBounds(bounds), style).addTo(highlightLayer);
  fitView(bounds ?? sheet.bounds);
  const windowRank = unlabelledWindows.indexOf(windows[windowIndex]) + 1;
  const progressText = `Uncertain window ${windowRank} of ${unlabelledWindows.length}.`;
  setText("review-message", bounds ? progressText : "There are no more uncertain windows.");
}

for (const status of REVIEW_STATUSES)
  getElement(status).onclick = catchErrors(() => toggleReviewStatus(status));
getElement("next-result").onclick = catchErrors(openNextResult);
getElement("next-uncertain-window").onclick = catchErrors(showNextUncertainWindow);
getElement("correct").onclick = () => sheet.isOpen && createRegion(getRegionSize());
addListener("sheet", () => resultList.response && renderResults());
