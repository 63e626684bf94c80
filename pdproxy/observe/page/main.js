// Asks for the figures once a second, and follows the reader's choices.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const TOKEN_KEY = "pdproxy admin token";

const $ = (id) => document.getElementById(id);
const view = { filter: "", on: new Set(), paused: false };
let latest = null;

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function get(path) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  // A header holds bytes, and the proxy reads them as UTF-8.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  throw new Refused(response.status, body?.error?.message ?? `pdproxy answered ${response.status}.`);
}

function render() {
  if (latest) patch($("content"), content(latest.state, latest.activity, view));
}

async function refresh() {
  try {
    // In turn, so that one connection, and with it one worker, gives all the figures.
    latest = { state: await get("admin/state"), activity: await get("admin/activity"), at: new Date() };
  } catch (error) {
    return error.status === 401 ? askForToken() : showFailure(error);
  }
  $("controls").hidden = false;
  $("content").classList.remove("stale");
  patch($("badges"), badges(latest.state));
  patch($("problems"), problems(latest.state));
  render();
}

function showFailure(error) {
  const cause = error instanceof Refused ? error.message : "pdproxy does not answer.";
  const since = latest ? ` The figures are from ${latest.at.toLocaleTimeString()}.` : "";
  patch($("badges"), [h("span.badge.dot.bad", "No contact")]);
  patch($("problems"), [h("p.problem.bad", cause + since)]);
  $("content").classList.add("stale");
}

function askForToken() {
  patch($("problems"), sessionStorage.getItem(TOKEN_KEY) ? [h("p.problem.bad", "That token is wrong.")] : []);
  sessionStorage.removeItem(TOKEN_KEY);
  latest = null;
  for (const id of ["badges", "content"]) patch($(id), []);
  $("controls").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

async function poll() {
  try {
    if (!view.paused && !document.hidden && $("login").hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

function setFilter(text) {
  view.filter = text.trim().toLowerCase();
  render();
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN_KEY, $("token").value.trim());
  $("token").value = "";
  $("login").hidden = true;
  refresh();
});

$("filter").addEventListener("input", () => setFilter($("filter").value));

$("pause").addEventListener("click", () => {
  view.paused = !view.paused;
  $("pause").setAttribute("aria-pressed", view.paused);
  $("pause").textContent = view.paused ? "Paused" : "Pause";
});

$("content").addEventListener("click", ({ target: { dataset } }) => {
  if (dataset.filter) {
    $("filter").value = dataset.filter === $("filter").value ? "" : dataset.filter;
    setFilter($("filter").value);
  } else if (dataset.toggle) {
    if (!view.on.delete(dataset.toggle)) view.on.add(dataset.toggle);
    render();
  }
});

refresh().finally(() => setTimeout(poll, POLL_MS));
