// Asks for the figures once a second, and follows the reader's choices.

const POLL_MS = 1000;
const TYPING_MS = 200;
const TIMEOUT_MS = 5000;
const TOKEN_KEY = "pdproxy admin token";

const $ = (id) => document.getElementById(id);
const view = {
  filter: "",
  on: new Set(), // The toggles that are pressed.
  paused: false,
  opened: null, // The key of the request whose attempts are shown.
  held: null, // The rows of the request list, while it stands still.
  followed: [], // The latest rows with the opened request's id.
};
let latest = null;
let listed = [];
let typing = null;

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

/** Note when each row arrived, so that its age can go on while the list stands still. */
function stamped(answer) {
  for (const list of [answer.requests, answer.troubled, answer.open]) for (const row of list ?? []) row.seenAt = performance.now();
  return answer;
}

const searchQuery = () => `${new URLSearchParams({ q: view.filter, troubled: view.on.has("troubled"), open: view.on.has("open") })}`;

function render() {
  if (!latest) return;
  const { state, activity } = latest;
  listed = requestRows(latest, view);
  view.held &&= listed;
  // A search for a request would empty every pool, so the pools are then left out.
  const showPools = !view.filter || state.endpoints.some((each) => matchesEndpoint(view, each));
  const inUse = state.pools.filter((pool) => !state.old_router || state.endpoints.some((each) => each.pool === pool.name));
  const pools = showPools ? inUse.map((pool) => poolCard(pool, state.endpoints, activity.pools[pool.name], view)) : [];
  patchKeepingFocus($("content"), [h("div", { ...(view.filter && { hidden: "" }) }, tiles(state, activity), sidesCard(state, activity)),
    h("div", pools), h("div", !view.filter && missesCard(activity)), requestsCard(listed, latest, view)]);
}

function showHeadline({ level, text }, since_s) {
  patch($("headline"), [h(`span.badge.dot.${level}`, text)]);
  patch($("since"), since_s == null ? [] : [h(`span.${level}`, since(since_s))]);
  document.title = `${text} · pdproxy`;
}

/** Pausing stops the figures. The headline and the problems stay live, so that they never mislead. */
async function refresh() {
  try {
    const [state, activity] = await Promise.all([get("admin/state"), get("admin/activity")]);
    if (!view.paused || !latest) {
      latest = { found: latest?.found, state, activity: stamped(activity), at: new Date() };
      await Promise.all([search(), followOpened()]);
    }
    const paused = view.paused ? [h("p.problem.dim", `The figures below are paused at ${latest.at.toLocaleTimeString()}.`)] : [];
    showHeadline(activity.headline, activity.since_s);
    patch($("badges"), badges(state, activity));
    patch($("problems"), [...activity.problems.map(problem), ...paused]);
  } catch (error) {
    return showFailure(error);
  }
  $("controls").hidden = false;
  $("content").classList.remove("stale");
  if (!view.paused) render();
}

async function search() {
  const query = searchQuery();
  const found = view.filter ? stamped(await get(`admin/requests?${query}`)) : null;
  if (latest && query === searchQuery()) latest.found = found;
}

/** On a busy fleet, an open request can end and leave the recent ones between two polls. */
async function followOpened() {
  const row = view.held?.find((each) => each.key === view.opened);
  view.followed = row?.open ? stamped(await get(`admin/requests?${new URLSearchParams({ id: row.request_id })}`)).requests : [];
  // Its replica may have died before it could tell how the request ended.
  if (row?.open && !view.followed.some((each) => each.key === row.key)) view.followed.push({ ...row, open: false, outcome: "replica_silent" });
}

function showFailure(error) {
  if (error.status === 401) return askForToken();
  const cause = error instanceof Refused ? error.message : "pdproxy does not answer.";
  const since = latest ? ` The figures are from ${latest.at.toLocaleTimeString()}.` : "";
  showHeadline({ level: "bad", text: "No contact" });
  patch($("badges"), []);
  patch($("problems"), [problem({ level: "bad", text: cause + since })]);
  $("content").classList.add("stale");
}

function askForToken() {
  if (!$("login").hidden) return;
  patch($("problems"), sessionStorage.getItem(TOKEN_KEY) ? [problem({ level: "bad", text: "That token is wrong." })] : []);
  sessionStorage.removeItem(TOKEN_KEY);
  latest = null;
  for (const id of ["headline", "since", "badges", "content"]) patch($(id), []);
  document.title = "pdproxy";
  $("controls").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

async function poll() {
  try {
    if (document.hidden) document.title = "pdproxy"; // A hidden tab asks for nothing, so it claims nothing.
    else if ($("login").hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

/** The reader has asked for other requests than those that are listed. */
function listAnew() {
  view.filter = $("filter").value.trim();
  view.held = view.opened = null;
  if (latest) latest.found = null;
  render();
  clearTimeout(typing);
  typing = setTimeout(() => search().then(render, showFailure), TYPING_MS);
}

function press(key) {
  if (!view.on.delete(key)) view.on.add(key);
  const other = { open: "troubled", troubled: "open" }[key];
  if (!other) return render();
  view.on.delete(other);
  listAnew();
}

/** The list stands still while a request is opened, or while the keyboard is on one of its rows. */
function holdOrRelease() {
  const held = view.opened !== null || document.querySelector(".opener:focus-visible") !== null;
  view.held = held ? listed : null;
}

$("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN_KEY, $("token").value.trim());
  $("token").value = "";
  $("login").hidden = true;
  await refresh();
  if ($("login").hidden) $("filter").focus();
});

$("filter").addEventListener("input", listAnew);

$("pause").addEventListener("click", () => {
  view.paused = !view.paused;
  $("pause").setAttribute("aria-pressed", view.paused);
  $("pause").textContent = view.paused ? "Paused" : "Pause";
});

$("content").addEventListener("click", ({ target }) => {
  const data = target.closest("button")?.dataset ?? {};
  if (data.filter) {
    $("filter").value = data.filter === $("filter").value ? "" : data.filter;
    listAnew();
  } else if (data.toggle) {
    press(data.toggle);
  } else if (data.open) {
    view.opened = view.opened === data.open ? null : data.open;
    holdOrRelease();
    render();
  }
});

document.addEventListener("focusin", holdOrRelease);
document.addEventListener("focusout", () => setTimeout(holdOrRelease));

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    $("filter").focus();
  } else if (event.key === "Escape" && event.target === $("filter")) {
    $("filter").value = "";
    listAnew();
  } else if (event.key === "Escape" && view.held) {
    view.held = view.opened = null;
    document.querySelector("#requests .heading button").focus();
    render();
  }
});

refresh().finally(() => setTimeout(poll, POLL_MS));
