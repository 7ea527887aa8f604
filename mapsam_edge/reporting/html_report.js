const SHEETS_PER_PAGE = 25;
const MAX_MESSAGE_COUNT = 2000;
const LINK_TITLES = {
  "preview.png": "Preview",
  "mask.tif": "Mask",
  "probabilities.tif": "Probabilities",
  "lines.gpkg": "Lines",
  "lines.geojson": "Lines (GeoJSON)",
  "polygons.gpkg": "Polygons",
  "polygons.geojson": "Polygons (GeoJSON)",
  "record.json": "Record",
};
const TRANSLITERATIONS = { ß: "ss", ø: "o", ł: "l", đ: "d", ı: "i", æ: "ae", œ: "oe" };

const getElement = (id) => document.getElementById(id);
const report = JSON.parse(getElement("data").textContent);
const searchInput = getElement("search");
const formatNumber = (value) => value.toLocaleString("en");

// The query "Zurich" matches "Zürich", whether its ü is precomposed or decomposed.
function normaliseText(text) {
  const unaccentedText = text.toLowerCase().normalize("NFKD").replace(/\p{M}/gu, "");
  return unaccentedText.replace(/[ßøłđıæœ]/g, (letter) => TRANSLITERATIONS[letter]);
}

function createElement(tag, textContent) {
  return Object.assign(document.createElement(tag), { textContent });
}

function renderResult(rank) {
  const [sheetName, pathPrefix, modelIndex, suffixIndex, ...reviewFields] = report.rows[rank];
  const [errorCount, foregroundPercent, message, reviewStatus] = reviewFields;
  const suffixes = [...report.suffixes[suffixIndex], "record.json"];
  const node = getElement("sheet").content.cloneNode(true);
  node.querySelector("h3").textContent = `${rank + 1}. ${sheetName}`;
  node.querySelector(".review-status").textContent = reviewStatus && `Review: ${reviewStatus}.`;
  node.querySelector(".warning").textContent = message && `${message}.`;
  node.querySelector(".statistics").textContent =
    `About ${formatNumber(errorCount)} pixels may be misclassified. ` +
    `Foreground on ${foregroundPercent}% of the area. Model ${report.models[modelIndex]}.`;
  for (const [suffix, title] of Object.entries(LINK_TITLES)) {
    if (suffixes.includes(suffix)) {
      const link = createElement("a", title);
      link.href = `./${pathPrefix}.${suffix}`;
      node.querySelector(".links").append(link, " ");
    }
  }
  const image = node.querySelector("img");
  if (suffixes.includes("review.jpg")) {
    image.onload = () => image.style.setProperty("width", `${image.naturalWidth}px`);
    image.src = `./${pathPrefix}.review.jpg`;
  } else {
    image.remove();
  }
  return node;
}

function renderIncompleteResults(status, query) {
  const matches = report[status].filter((message) => normaliseText(message).includes(query));
  const messages = matches.slice(0, MAX_MESSAGE_COUNT);
  if (matches.length > MAX_MESSAGE_COUNT) messages.push("report.csv lists all sheets.");
  const section = getElement(status);
  section.hidden = !messages.length;
  section.querySelector("ul").replaceChildren(...messages.map((text) => createElement("li", text)));
}

// The query and the page number are stored in the URL fragment, so that Back restores them.
const initialState = new URLSearchParams(location.hash.slice(1));
let pageNumber = Number.parseInt(initialState.get("page"), 10) || 1;
searchInput.value = initialState.get("search") ?? "";

function renderPage() {
  const query = normaliseText(searchInput.value);
  const isMatch = (rank) => !query || normaliseText(report.rows[rank][0]).includes(query);
  const ranks = [...report.rows.keys()].filter(isMatch);
  pageNumber = Math.max(1, Math.min(pageNumber, Math.ceil(ranks.length / SHEETS_PER_PAGE)));
  const offset = (pageNumber - 1) * SHEETS_PER_PAGE;
  const visibleRanks = ranks.slice(offset, offset + SHEETS_PER_PAGE);
  getElement("sheets").replaceChildren(...visibleRanks.map(renderResult));
  getElement("range").textContent = visibleRanks.length
    ? `${offset + 1}–${offset + visibleRanks.length} of ${formatNumber(ranks.length)}`
    : "No sheets";
  getElement("previous").disabled = pageNumber === 1;
  getElement("next").disabled = offset + SHEETS_PER_PAGE >= ranks.length;
  renderIncompleteResults("failed", query);
  renderIncompleteResults("waiting", query);
  const fragment = new URLSearchParams({ search: searchInput.value, page: pageNumber });
  history.replaceState(null, "", `#${fragment}`);
}

function goToPage(newPageNumber) {
  pageNumber = newPageNumber;
  renderPage();
  window.scrollTo(0, 0);
}

getElement("previous").onclick = () => goToPage(pageNumber - 1);
getElement("next").onclick = () => goToPage(pageNumber + 1);
searchInput.oninput = () => goToPage(1);
document.onkeydown = (event) => {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (event.key.toLowerCase() === "o" && !hasModifier && event.target !== searchInput) {
    getElement("overlay").click();
  }
};
renderPage();
