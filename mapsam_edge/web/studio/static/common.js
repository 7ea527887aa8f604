// Shared by all modules: API requests, the latest server state, events and DOM helpers.
// In user-visible text, an annotation region is a "square", after the stored layer `squares`.

// These enums mirror the Python enums of the same names.
export const GeometryType = Object.freeze({ LINES: "lines", POLYGONS: "polygons" });
export const PredictionSource = Object.freeze({ MODEL: "model", RESULTS: "results" });

export const store = { step: null, state: null };
export const getElement = (id) => document.getElementById(id);
export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const eventBus = new EventTarget();
export const addListener = (eventName, listener) =>
  eventBus.addEventListener(eventName, catchErrors(listener));
export const emitEvent = (eventName) => eventBus.dispatchEvent(new Event(eventName));

const ERROR_TIMEOUT_MS = 9000;

export async function callApi(method, route, body) {
  const headers = { "Content-Type": "application/json" };
  const options = { method, headers, body: JSON.stringify(body) };
  const response = await fetch(`api/${route}`, options).catch(() => {
    throw new Error("The studio server is not responding; restart it. No saved change is lost.");
  });
  const responseBody = await response.json();
  if (!response.ok) throw new Error(responseBody.detail);
  return responseBody;
}

export async function refreshState() {
  store.state = await callApi("GET", "state");
  emitEvent("state");
}

let errorTimer;
// Wraps `action` so that the message of an exception is displayed.
export function catchErrors(action) {
  return async (...args) => {
    try {
      await action(...args);
    } catch (error) {
      setText("error-message", error.message);
      clearTimeout(errorTimer);
      errorTimer = setTimeout(() => setText("error-message", ""), ERROR_TIMEOUT_MS);
    }
  };
}

// Changes are sent to the server sequentially, in the order of the calls.
let changeQueue = Promise.resolve();
export function enqueueChange(sendChange) {
  changeQueue = changeQueue.then(catchErrors(sendChange));
  return changeQueue;
}

// An empty `text` hides the element.
export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
  getElement(id).hidden = !text;
}

// String `children` become text nodes, so a file name cannot inject HTML.
export function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

// Skips unchanged `rows`: replacing the list items would remove the keyboard focus.
const renderedRows = {};
export function renderList(id, rows, renderRow = (text) => text) {
  if (renderedRows[id] === JSON.stringify(rows)) return;
  renderedRows[id] = JSON.stringify(rows);
  getElement(id).replaceChildren(
    ...rows.map((row, index) => createElement("li", {}, ...[renderRow(row, index)].flat())),
  );
}

// A list that is paginated by the server and filtered by the input `${id}-search`.
export class PaginatedList {
  rows = [];
  #latestRequestId = 0;

  constructor(id, route, onChange) {
    Object.assign(this, { id, route, onChange, searchInput: getElement(`${id}-search`) });
    this.searchInput.oninput = catchErrors(() => this.loadRows());
  }

  async loadRows({ offset = 0, refresh = false } = {}) {
    const requestId = ++this.#latestRequestId;
    const query = new URLSearchParams({ search: this.searchInput.value, offset, refresh });
    const response = await callApi("GET", `${this.route}?${query}`);
    if (requestId !== this.#latestRequestId) return;
    this.rows = [...this.rows.slice(0, offset), ...response.rows];
    this.response = response;
    this.onChange();
  }

  get hasNextPage() {
    return this.rows.length < this.response?.total_count;
  }

  loadNextPage() {
    return this.loadRows({ offset: this.rows.length });
  }

  renderRows(toListItem, onSelect) {
    const items = this.rows.map(toListItem);
    if (this.hasNextPage)
      items.push({ label: "Show more", badge: formatCount(this.response.total_count, "sheet") });
    renderList(this.id, items, ({ label, badge, isCurrent }, index) => {
      const onclick = catchErrors(() =>
        index < this.rows.length ? onSelect(this.rows[index]) : this.loadNextPage(),
      );
      const properties = { type: "button", onclick, ariaCurrent: `${!!isCurrent}` };
      const badgeElement = createElement("span", { className: "muted" }, badge ?? "");
      return createElement("button", properties, label, badgeElement);
    });
  }
}
