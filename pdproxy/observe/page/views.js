// What the page shows, from /admin/state, /admin/activity and the reader's own choices (`view`).

const ROLES = ["prefill", "decode", "unsplit"];
const PHASES = ["waiting", "prefill", "handover"];
const MOST_ROWS = 12;
const ROWS_OF_MANY = 6;
const FIRST_REQUESTS = 20;
const RATE_STEPS = 4;

const matches = (view, ...texts) => texts.some((text) => text?.toLowerCase().includes(view.filter));
const toggle = (view, key, label) => h("button", { "data-toggle": key, "aria-pressed": view.on.has(key) }, label);

function badges({ ready, endpoints, ledger, regions, version }) {
  const out = endpoints.filter((each) => !each.healthy && !each.draining).length;
  const redis = ledger.backend === "redis";
  return [
    h(`span.badge.dot.${ready ? "good" : "bad"}`, ready ? "Ready" : "Not ready"),
    out > 0 && h("span.badge.dot.warn", `${out} of ${plural(endpoints.length, "endpoint")} out`),
    h("span.badge", plural(ledger.replicas, "replica")),
    redis ? h(`span.badge.dot.${ledger.state === "connected" ? "good" : "warn"}`, `Redis ${ledger.state}`) : h("span.badge", "Ledger in memory"),
    ...regions.map((each) => h(`span.badge.dot.${each.healthy ? "good" : "bad"}`, { title: each.url }, `Region ${each.name}`)),
    h("span.dim", `version ${version}`),
  ].filter(Boolean);
}

function problems({ pools, ledger, config, regions }) {
  const found = [];
  const say = (tone, text) => found.push(h(`p.problem.${tone}`, text));
  if (ledger.degraded) say("warn", `Routing goes on without Redis, and other replicas' load is not seen: ${ledger.problem}`);
  if (config.problem) say("warn", `The config file was not reloaded: ${config.problem}`);
  if (config.needs_restart.length) say("warn", `These changes need a restart: ${config.needs_restart.join(", ")}`);
  for (const each of regions) if (!each.healthy && each.problem) say("warn", `Region ${each.name} is out: ${each.problem}`);
  for (const pool of pools) {
    if (!pool.can_serve) say("bad", `The pool "${pool.name}" cannot serve: it lacks usable endpoints. Run pdproxy check to see why.`);
    if (pool.discovery_problem) say("warn", `Discovery fails in pool ${pool.name}: ${pool.discovery_problem}`);
    const pairs = pool.avoided_pairs.map((pair) => pair.map(shortUrl).join(" → "));
    if (pairs.length) say("warn", `KV transfers fail on ${plural(pairs.length, "pair")} in pool ${pool.name}, now avoided: ${pairs.slice(0, 5).join(", ")}`);
  }
  return found;
}

// The tiles

function tiles(state, { summary, history }) {
  const loosest = (key) => Math.max(0, ...state.pools.map((pool) => pool[key]));
  const lately = (rates) => sum(rates.slice(-RATE_STEPS)) / Math.min(RATE_STEPS, rates.length);
  const span = age(history.step_s * history.requests_per_s.length);
  const scope = state.ledger.replicas > 1 ? " in this replica" : "";
  const failed = summary.failed > 0 && h("span.bad", ` · ${summary.failed} of the last ${summary.requests} failed`);
  const sessions = summary.requests ? `${percent(summary.with_session / summary.requests)} come with a session` : "No recent requests";
  return [
    h("div.tiles",
      tile("Requests", count(lately(history.requests_per_s)), "a second",
        [`${count(lately(history.output_tokens_per_s))} output tokens a second`, failed],
        sparkline(history.requests_per_s, "Requests a second")),
      latencyTile("Time to first token", summary.ttft_s, history.ttft_p90_s, loosest("ttft_target_s")),
      latencyTile("Time per token", summary.tpot_s, history.tpot_p90_s, loosest("tpot_target_s")),
      tile("Cache hits", percent(summary.hit_ratio), "of prompt tokens", sessions,
        sparkline(history.hit_ratio, "Cache hits", { top: 1 })),
      waitingTile(state, summary.mean_phases_s)),
    h("p.note", `Times and hits are of the last ${plural(summary.requests, "request")}${scope}, none older than 5 minutes. Lines show the last ${span}.`),
  ];
}

function tile(title, figure, unit, detail, chart, tone = "") {
  return h("section.card.tile", h("h2", title), h(`p.figure.${tone}`, h("b", figure), unit), h("p.dim", detail), chart);
}

function latencyTile(title, { p50, p90, p99 }, history, target) {
  const goal = duration(target).replace(/(\.0+)? /, "\u00a0");
  return tile(title, duration(p90), `p90, target\u00a0${goal}`, `p50 ${duration(p50)} · p99 ${duration(p99)}`,
    sparkline(history, `${title}, p90`, { target }), p90 > target ? "warn" : "");
}

function waitingTile(state, means) {
  const tokens = sum(state.pools.map((pool) => pool.queued_tokens));
  const seconds = PHASES.map((phase) => means[phase]);
  return tile("Waiting line", count(state.queued_requests), `${state.queued_requests === 1 ? "request" : "requests"}, ${count(tokens)} tokens`,
    "Mean path to a first token",
    [phaseBar(seconds), h("p.legend", PHASES.map((phase) => h(`span.key.${phase}`, `${phase} ${duration(means[phase])}`)))]);
}

function phaseBar(seconds, whole = sum(seconds)) {
  return bar(...PHASES.map((phase, index) => [phase, seconds[index] / whole]));
}

// The pools

function poolCard(pool, endpoints, view) {
  const own = endpoints.filter((each) => each.pool === pool.name);
  const models = pool.models.slice(0, 4).map((model) => name(model));
  const roles = ROLES.map((role) => [role, own.filter((each) => each.role === role)]).filter(([, members]) => members.length);
  return h("section.card.pool",
    h("div.heading", h("h2", h("span.dim", "Pool "), pool.name), h("span.badge", pool.engine), models,
      pool.models.length > models.length && h("span.dim", `and ${pool.models.length - models.length} more`),
      h(`span.last.${pool.queued_requests ? "warn" : "dim"}`, `${count(pool.queued_requests)} waiting`)),
    h("div.roles", roles.map(([role, members]) => roleSection(pool, role, members, view))),
    !roles.length && h("p.empty", "It has no endpoints yet."));
}

function roleSection(pool, role, endpoints, view) {
  const key = JSON.stringify([pool.name, role]);
  const busiest = Math.max(1, ...endpoints.map((each) => each.inflight_tokens));
  const load = (each) => role === "prefill" ? (each.backlog_s ?? 0) / pool.ttft_target_s : each.inflight_tokens / (each.capacity_tokens ?? 2 * busiest);
  const found = endpoints.filter((each) => matches(view, each.url, each.pairing, pool.name, condition(each)[1]));
  const many = found.length > MOST_ROWS;
  const urgency = (each) => (!each.healthy ? 2e9 : each.draining ? 1e9 : load(each));
  const rows = many && !view.on.has(key) ? found.toSorted((a, b) => urgency(b) - urgency(a) || b.inflight_tokens - a.inflight_tokens).slice(0, ROWS_OF_MANY) : found;
  const up = endpoints.filter((each) => each.healthy && !each.draining).length;
  const columns = endpointColumns(role, load);
  const broken = (each) => each.healthy || each.inflight_requests ? null : [
    ...columns.slice(0, 2).map(([, , , content]) => h("td", content(each))),
    h("td.prose.dim", { colspan: columns.length - 2 }, each.problem ?? (each.state === "ejected" ? "Its requests keep failing" : "")),
  ];
  return h("section.role",
    h("div.heading", h(`h3.key.${role}`, role), h(`span.${up < endpoints.length ? "warn" : "dim"}`, `${up} of ${endpoints.length} up`),
      h("span.last.dim", { title: "What is asked of these endpoints, over what they can take" }, "saturation"),
      gauge(role, pool.saturation[role], percent(pool.saturation[role]))),
    endpoints.length > MOST_ROWS && h("div.cells", endpoints.map((each) => cell(each, load(each)))),
    rows.length ? table(columns, rows, broken) : h("p.empty", "No endpoint matches the filter."),
    many && toggle(view, key, view.on.has(key) ? "Show the troubled and the busiest" : `Show all ${found.length}`));
}

/** Its tone and its word. */
function condition({ healthy, draining, state }) {
  if (draining) return ["warn", "draining"];
  return [healthy ? "good" : state === "unknown" ? "dim" : "bad", state];
}

function cell(endpoint, load) {
  const [tone, word] = condition(endpoint);
  const title = `${endpoint.url}: ${word}, ${plural(endpoint.inflight_requests, "request")}, ${count(endpoint.inflight_tokens)} tokens`;
  const style = `--level: ${Math.round(15 + 85 * Math.min(1, load))}%`;
  return h(`button.cell.${endpoint.role}.${tone}`, { title, style, tabindex: -1, "data-filter": endpoint.url }, { bad: "×", warn: "–" }[tone]);
}

function endpointColumns(role, load) {
  const prefill = role === "prefill";
  const status = (each) => h(`span.dot.${condition(each)[0]}`, { title: each.problem ?? "" }, condition(each)[1]);
  const ofCapacity = (each) => each.capacity_tokens && h("span.dim", ` / ${count(each.capacity_tokens)}`);
  return [
    ["Endpoint", "", "", (each) => [name(shortUrl(each.url), each.url), each.pairing && [" ", h("span.dim", name(each.pairing))]]],
    ["Health", "", "", status],
    ["Requests", "number", "Booked legs, and those that wait for this endpoint",
      (each) => [count(each.inflight_requests), each.queued_requests > 0 && h("span.warn", ` +${count(each.queued_requests)}`)]],
    ["Token load", "", prefill ? "Booked tokens. The bar is the time left to compute them, over the TTFT target" : "Booked tokens, of the KV capacity",
      (each) => gauge(role, load(each), h("span", count(each.inflight_tokens), !prefill && ofCapacity(each)))],
    ["Cache", "number", "Prompt tokens that routing believes it holds", (each) => [count(each.cached_tokens), prefill && ofCapacity(each)]],
    prefill
      ? ["Tokens/s", "number", "Routing's estimate of its prefill speed", (each) => count(each.tokens_per_s)]
      : ["Per token", "number", "Its recent time per output token", (each) => duration(each.tpot_s)],
  ];
}

// The requests

const REASONS = {
  session: "Its session is there",
  cache: "Its prefix is cached there",
  load: "Least loaded",
  spill: "Its cache was too busy",
  local: "Cheaper on decode",
  round_robin: "Round robin",
  hash: "Hash of its session",
};
const MODES = { whole: "served whole", fallback: "decode served it alone" };
const words = (code) => code.replaceAll("_", " ");

function why(request) {
  const reason = request.to_region ? `Sent to region ${request.to_region}` : REASONS[request.placement] ?? words(request.placement);
  const notes = [MODES[request.mode], request.slices && plural(request.slices, "slice"), request.from_region && `from region ${request.from_region}`];
  const troubles = [
    request.retries.length && `retried (${request.retries.join(", ")})`,
    request.resumes.length && `resumed (${request.resumes.join(", ")})`,
    ...request.anomalies.map(words),
  ];
  const listed = (items) => items.filter(Boolean).map((item) => ` · ${item}`).join("");
  return [reason || h("span.dim", request.outcome === "ok" ? request.route : "Not placed"), h("span.dim", listed(notes)), h("span.warn", listed(troubles))];
}

function outcome({ status, outcome }) {
  if (outcome === "ok") return h("span.good", `${status}`);
  return h(`span.${status >= 500 ? "bad" : "warn"}`, `${status} ${words(outcome)}`);
}

function hits({ prompt_tokens: prompt, cached_tokens: cached, expected_cached_tokens: expected }) {
  if (!prompt || cached == null) return NONE;
  const title = `${cached} tokens were cached; routing expected ${expected}`;
  return h("span.gauge", { title }, bar(["cached", cached / prompt]), percent(cached / prompt));
}

function firstToken({ ttft_s, phases_s }, slowest) {
  if (phases_s == null) return duration(ttft_s);
  const title = PHASES.map((phase, index) => `${phase} ${duration(phases_s[index])}`).join(", ");
  return h("span.gauge", { title }, phaseBar(phases_s, slowest), duration(ttft_s));
}

function requestsCard(activity, view) {
  const troubled = view.on.has("troubled");
  const found = (troubled ? activity.troubled : activity.requests).filter((each) =>
    matches(view, each.request_id, each.session, each.model, each.tenant, each.pool, each.prefill, each.decode, words(each.outcome)));
  const rows = view.on.has("requests") ? found : found.slice(0, FIRST_REQUESTS);
  const slowest = Math.max(...rows.map((each) => each.ttft_s ?? 0));
  const varies = (key) => new Set(rows.map((each) => each[key]).filter(Boolean)).size > 1;
  const endpoint = (url) => (url ? name(shortUrl(url), url) : NONE);
  const columns = [
    ["Ago", "number.dim", "Since it ended", (each) => age(each.age_s)],
    ["Status", "wraps", "", outcome],
    ["Request", "", "Its x-request-id", (each) => name(each.request_id.slice(0, 8), `${each.request_id} on ${each.route}`)],
    rows.some((each) => each.tenant) && ["Tenant", "", "", (each) => name(each.tenant || NONE)],
    varies("model") && ["Model", "", "", (each) => name(each.model.split("/").at(-1) || NONE, each.model)],
    ["Session", "", "A digest of the client's session id", (each) => (each.session ? name(each.session.slice(0, 8), each.session) : NONE)],
    ["Prefill", "", "", (each) => endpoint(each.prefill)],
    ["Decode", "", "", (each) => endpoint(each.decode)],
    ["Why there", "prose", "Why its prompt was computed where it was", why],
    ["Prompt", "number", "Tokens", (each) => count(each.prompt_tokens)],
    ["Cached", "", "", hits],
    ["First token", "", "Waiting, prefill and handover. Streams only", (each) => firstToken(each, slowest)],
    ["Output", "number", "Tokens", (each) => count(each.output_tokens)],
    ["Total", "number", "", (each) => duration(each.duration_s)],
  ].filter(Boolean);
  const nothing = view.filter ? "No request matches the filter." : troubled ? "No request has had trouble." : "No requests yet.";
  return h("section.card", { id: "requests" },
    h("div.heading", h("h2", "Recent requests"), h("span.last"),
      (found.length > FIRST_REQUESTS) && toggle(view, "requests", `Show ${found.length}`),
      toggle(view, "troubled", "Errors and retries only")),
    rows.length ? table(columns, rows) : h("p.empty", nothing));
}

function content(state, activity, view) {
  return [...tiles(state, activity), ...state.pools.map((pool) => poolCard(pool, state.endpoints, view)), requestsCard(activity, view)];
}
