// The list of requests, and the attempts of the one that the reader has opened.

const FIRST_REQUESTS = 20;
const MODES = { lent: "lent", whole: "served whole", fallback: "decode served it alone" };

const endpointName = (url) => (url ? name(shortened(shortUrl(url), 24, 15, 8), url) : h("span.dim", "none"));

/** The rows to list. `found` is the fleet's answer to the reader's search, if there is one. */
function requestRows({ activity, found }, view) {
  const list = view.on.has("open") ? "open" : view.on.has("troubled") ? "troubled" : "requests";
  const rows = view.filter ? found?.requests ?? [] : activity[list];
  if (!view.held) return rows;
  // Rows must not move under a reader who is among them, so they keep their places and are only brought up to date.
  const fresh = new Map([...activity.open, ...activity.troubled, ...activity.requests, ...rows, ...view.followed].map((row) => [row.key, row]));
  return view.held.map((row) => fresh.get(row.key) ?? row);
}

function requestsCard(rows, { activity, found }, view) {
  const shown = view.on.has("requests") ? rows : rows.slice(0, FIRST_REQUESTS);
  const below = (each) => each.key === view.opened && detail(each);
  return h("section.card", { id: "requests" },
    h("div.heading", h("h2", view.filter ? "Matching requests" : view.on.has("open") ? "Open requests, oldest first" : "Recent requests"),
      h("span.dim", view.held && "The list stands still while you read it. Escape lets it move."), h("span.last"),
      toggle(view, "open", `Open now (${count(activity.open_requests)})`),
      toggle(view, "troubled", "Errors and retries only"),
      rows.length > FIRST_REQUESTS && toggle(view, "requests", `Show ${rows.length}`)),
    shown.length ? table(requestColumns(shown, view), shown, { below }) : h("p.empty", noRequests(activity, found, view)),
    view.filter && found && h("p.note", searchNote(found)));
}

function noRequests(activity, found, view) {
  if (view.filter) return found ? "No request matches." : "Searching…";
  if (view.on.has("open")) return "No request is open.";
  if (view.on.has("troubled")) return "No request has had trouble.";
  return activity.open_requests ? "No request has ended yet." : "No requests yet.";
}

function searchNote({ matches, searched, complete_for_s: span, coverage }) {
  const reach = span == null ? "" : `, including all of the last ${age(span)}`;
  return `${matches.toLocaleString("en")} found among ${plural(searched, "request")}${reach}, with news from ${scope(coverage)}. ` +
    "Older requests are in the log. A session's name must be given whole.";
}

function requestColumns(rows, view) {
  const slowest = Math.max(...rows.map((each) => each.ttft_s ?? 0));
  const varies = (key) => new Set(rows.map((each) => each[key]).filter(Boolean)).size > 1;
  const opener = (each) => h("button.opener",
    { "data-key": each.key, "data-open": each.key, "aria-expanded": each.key === view.opened },
    name(shortId(each.request_id, rows.map((row) => row.request_id)), each.request_id));
  return [
    ["Request", "bare", "Its x-request-id. Select it to see each attempt", opener],
    ["Status", "bare.wraps", "", outcome],
    ["Ago", "number.dim", "The time since it ended", (each) => (each.open ? "now" : age(each.age_s + (performance.now() - each.seenAt) / 1000))],
    rows.some((each) => each.tenant) && ["Tenant", "wide", "", (each) => name(each.tenant || NONE)],
    varies("model") && ["Model", "wide", "", (each) => name(each.model.split("/").at(-1) || NONE, each.model)],
    ["Session", "wide", "A digest of the client's session name", (each) => (each.session ? name(each.session.slice(0, 8), each.session) : h("span.dim", "none"))],
    ["Prefill", "", "", (each) => endpointName(each.prefill)],
    ["Decode", "", "", (each) => endpointName(each.decode)],
    ["Why there", "prose", "Why its prompt was computed where it was", why],
    ["Prompt", "number", "Tokens", (each) => count(each.prompt_tokens)],
    ["Cached", "", "The share of its prompt that was found in a cache", hits],
    ["First token", "", "Waiting, prefill and handover. Only streams show it", (each) => firstToken(each, slowest)],
    ["Output", "number.wide", "Tokens", (each) => count(each.output_tokens)],
    ["Total", "number", "", (each) => duration(each.duration_s)],
  ].filter(Boolean);
}

function why(request) {
  const notes = [MODES[request.mode], request.slices && plural(request.slices, "slice"), request.from_region && `from region ${request.from_region}`];
  const failures = request.attempts.filter((each) => each.failed_endpoint).map((each) => shortUrl(each.what_happened));
  const troubles = [...new Set(failures), request.resumes.length && "resumed", ...Object.keys(request.misses).filter(isLoss).map(words), ...request.anomalies.map(words)];
  const listed = (items) => items.filter(Boolean).map((item) => ` · ${item}`).join("");
  const unplaced = request.open ? (request.pool ? "Waiting in the queue" : "Being read") : request.pool && request.outcome !== "ok" ? "Not placed" : request.path;
  return [request.why || h("span.dim", unplaced), h("span.dim", listed(notes)), h("span.warn", listed(troubles))];
}

function outcome({ open, status, outcome, failed }) {
  if (open) return h("span.dot.dim", "open");
  if (status == null) return h("span.warn", words(outcome));
  return outcome === "ok" ? h("span.good", `${status}`) : h(`span.${failed ? "bad" : "warn"}`, `${status} ${words(outcome)}`);
}

function hits({ prompt_tokens: prompt, cached_tokens: cached, expected_cached_tokens: expected, why_missed }) {
  if (!prompt || cached == null) return NONE;
  const title = `${cached} tokens were cached; routing expected ${expected}. ${why_missed}`;
  return h("span.gauge", { title }, bar(["cached", cached / prompt]), percent(cached / prompt));
}

function firstToken({ ttft_s, phases_s }, slowest) {
  if (phases_s == null) return duration(ttft_s);
  const phases = Object.fromEntries(PHASES.map((phase, index) => [phase, phases_s[index]]));
  const title = PHASES.map((phase) => `${phase} ${duration(phases[phase])}`).join(", ");
  return h("span.gauge", { title }, phaseBar(phases, slowest), duration(ttft_s));
}

function detail(request) {
  const code = (text) => text && h("code", text);
  const tokens = ["prompt", "cached", "output"].map((kind) => `${count(request[`${kind}_tokens`])} ${kind}`).join(", ");
  return h("div.detail",
    facts(["Id", code(request.request_id)], ["Replica", code(request.replica)], ["Path", code(`${request.method} ${request.path}`)],
      ["Model", code(request.model || request.unlisted_model)], ["Pool", request.pool], ["Group", request.group], ["Version", request.version],
      ["Client", code(request.client)], ["Tenant", request.tenant],
      ["Key id", code(request.key_id)], ["Session", code(request.session)], ["Trace", code(request.trace_id)],
      ["Tokens", tokens + (request.usage_is_estimate ? " (estimated)" : "")], ["Not cached", request.why_missed],
      ["Billed as cached", request.billed_cached_tokens !== request.cached_tokens && count(request.billed_cached_tokens)], ["Resumed by", request.resumes.join(", ")],
      ["Not resumed", words(request.not_resumed)], ["The client was told", request.error_message]),
    request.attempts.length ? h("ol", request.attempts.map(attemptItem)) : h("p.dim", request.open ? (request.pool ? "It is waiting in the proxy's queue." : "Its body is being read.") : "It reached no engine."));
}

function attemptItem(attempt) {
  const tone = attempt.outcome === "ok" ? "good" : attempt.failed_endpoint ? "bad" : attempt.outcome === "open" ? "" : "warn";
  return h("li",
    h("p", h(`b.${tone}`, attempt.what_happened), h("span.dim", ` · ${attempt.purpose}, from ${duration(attempt.began_s)}`)),
    facts(["Region", attempt.region], ["Prefill", attempt.prefill && h("code", shortUrl(attempt.prefill))],
      ["Decode", attempt.decode && h("code", shortUrl(attempt.decode))],
      ["Why there", attempt.why],
      ["Cached tokens", attempt.why && `${count(attempt.expected_cached_tokens)} expected${attempt.cached_tokens == null ? "" : `, ${count(attempt.cached_tokens)} reported`}`]),
    h("p.legend", phaseBar(attempt.phases_s), phaseKeys(attempt.phases_s)));
}
