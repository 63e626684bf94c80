// The pools and their endpoints.

const ROLES = ["prefill", "decode", "unsplit"];
const TIERS = { gpu: "GPU", offload: "offload" };
const MOST_ROWS = 12;
const ROWS_OF_MANY = 6;

const matches = (view, ...texts) => texts.some((text) => text?.toLowerCase().includes(view.filter.toLowerCase()));
const matchesEndpoint = (view, each) => matches(view, each.url, each.pairing, each.pool, condition(each)[1]);

/** Each pair is a name and its content. Pairs without content are left out. */
function facts(...pairs) {
  return h("dl.facts", pairs.filter((pair) => pair && pair[1]).map(([term, content]) => h("div", h("dt", term), h("dd", content))));
}

function poolFacts(pool, endpoints, summary) {
  const against = (p90, target) => [h(`span.${p90 > target ? "warn" : ""}`, duration(p90)), h("span.dim", ` (target ${goal(target)})`)];
  const { routing, change_role: advice } = pool;
  const lentBy = (role) => sum(endpoints.filter((each) => each.role === role).map((each) => each.lent_requests));
  const source = { setting: "set in the config", reported: "reported" }[routing.scheduling_source];
  const tiers = new Set(endpoints.flatMap((each) => (each.tiers ?? []).map((tier) => TIERS[tier.name] ?? tier.name)));
  if (routing.shared_store) tiers.add("shared store");
  const waiting = routing.waiting_conversations;
  const longest = routing.longest_conversation_wait_s > 0 ? `, here for up to ${age(routing.longest_conversation_wait_s)}` : "";
  return facts(
    ["First token, p90", against(summary?.ttft_s.p90, pool.ttft_target_s)],
    ["Per token, p90", against(summary?.tpot_s.p90, pool.tpot_target_s)],
    ["Cache hits", percent(summary?.hit_ratio)],
    ["Scheduling", [words(routing.scheduling), source && h("span.dim", ` (${source})`)]],
    ["Cache tiers", [...tiers].join(" + ") || NONE],
    ["Live conversations", [`${count(routing.working_set_tokens)} tokens`,
      routing.cache_capacity_tokens && h("span.dim", ` of ${count(routing.cache_capacity_tokens)}`)]],
    ["Lent", ROLES.map((role) => [role, lentBy(role)]).filter(([, lent]) => lent)
      .map(([role, lent]) => `${plural(lent, "request")} on ${role}`).join(", ")],
    ["Ratio", advice && h("span.warn", `make ${advice.endpoints.map(shortUrl).join(", ")} a ${advice.to} server`)],
    ["Waiting for cache room", h(`span.${waiting ? "warn" : ""}`, waiting ? plural(waiting, "conversation") + longest : "none")]);
}

function poolCard(pool, endpoints, summary, view) {
  const own = endpoints.filter((each) => each.pool === pool.name);
  const models = pool.models.slice(0, 4).map((model) => name(model));
  const roles = ROLES.map((role) => [role, own.filter((each) => each.role === role)]).filter(([, members]) => members.length);
  return h("section.card.pool",
    h("div.heading", h("h2", h("span.dim", "Pool "), pool.name), h("span.badge", pool.engine), models,
      pool.models.length > models.length && h("span.dim", `and ${pool.models.length - models.length} more`),
      h(`span.last.${pool.queued_requests ? "warn" : "dim"}`, `${count(pool.queued_requests)} queued`)),
    poolFacts(pool, own, summary),
    h("div.roles", roles.map(([role, members]) => roleSection(pool, role, members, view))),
    !roles.length && h("p.empty", "It has no endpoints yet."));
}

function roleSection(pool, role, endpoints, view) {
  const key = JSON.stringify([pool.name, role]);
  const busiest = Math.max(1, ...endpoints.map((each) => each.inflight_tokens));
  const load = (each) => role === "prefill" ? (each.backlog_s ?? 0) / pool.ttft_target_s : each.inflight_tokens / (each.capacity_tokens ?? 2 * busiest);
  const found = endpoints.filter((each) => matchesEndpoint(view, each));
  const many = found.length > MOST_ROWS;
  const urgency = (each) => (!each.healthy ? 3e9 : each.state !== "up" ? 2e9 : each.draining ? 1e9 : load(each));
  const rows = many && !view.on.has(key) ? found.toSorted((a, b) => urgency(b) - urgency(a) || b.inflight_tokens - a.inflight_tokens).slice(0, ROWS_OF_MANY) : found;
  const up = endpoints.filter((each) => condition(each)[0] === "good").length;
  const columns = endpointColumns(role, load);
  const cells = (each, usual) => (each.healthy || each.inflight_requests ? usual
    : [...usual.slice(0, 2), h("td.prose.dim", { colspan: columns.length - 2 }, trouble(each))]);
  const below = (each) => each.problem && (each.healthy || each.inflight_requests > 0) && h("span.dim", trouble(each));
  return h("section.role",
    h("div.heading", h(`h3.key.${role}`, role), h(`span.${up < endpoints.length ? "warn" : "dim"}`, `${up} of ${endpoints.length} up`),
      h("span.last.dim", { title: "The work asked of these endpoints, divided by the work that they can take" }, "saturation"),
      gauge(role, pool.saturation[role], percent(pool.saturation[role]))),
    endpoints.length > MOST_ROWS && h("div.cells", endpoints.map((each) => cell(each, load(each)))),
    rows.length ? table(columns, rows, { cells, below }) : h("p.empty", "No endpoint matches the filter."),
    many && toggle(view, key, view.on.has(key) ? "Show the troubled and the busiest" : `Show all ${found.length}`));
}

function trouble({ problem, since_s, retry_in_s }) {
  const times = [since_s >= 1 && `for ${age(since_s)}`, retry_in_s != null && `tried again in ${age(retry_in_s)}`].filter(Boolean);
  return problem ? problem + (times.length ? ` (${times.join(", ")})` : "") : "";
}

/** An endpoint's colour and its state in a word. */
function condition({ healthy, draining, state }) {
  if (draining) return ["warn", state === "up" ? "draining" : `${state}, draining`];
  if (state === "up" && healthy) return ["good", state];
  return [{ unknown: "dim", suspect: "warn", asleep: "warn", paused: "warn" }[state] ?? "bad", state];
}

function cell(endpoint, load) {
  const [tone, word] = condition(endpoint);
  const title = `${endpoint.url}: ${word}, ${plural(endpoint.inflight_requests, "request")}, ${count(endpoint.inflight_tokens)} tokens`;
  const style = `--level: ${Math.round(15 + 85 * Math.min(1, load))}%`;
  return h(`button.cell.${endpoint.role}.${tone}`, { title, "aria-label": title, style, tabindex: -1, "data-filter": endpoint.url }, { bad: "×", warn: "–" }[tone]);
}

/** What routing believes an endpoint has cached, of what it believes the endpoint can hold over all tiers. */
function cache({ cached_tokens: cached, cache_capacity_tokens: capacity, capacity_tokens: gpu, tiers }) {
  const title = (tiers ?? []).map((tier) => `${TIERS[tier.name] ?? tier.name}: ${count(tier.cached_tokens)} of ${count(tier.capacity_tokens)}`);
  return h("span", { title: title.join("\n") }, count(cached),
    h("span.dim", capacity ? ` / ${count(capacity)}` : gpu && ` / ${count(gpu)}+`, tiers?.length > 1 && `, ${tiers.length} tiers`));
}

function endpointColumns(role, load) {
  const prefill = role === "prefill";
  const status = (each) => h(`span.dot.${condition(each)[0]}`, { title: each.problem ?? "" }, condition(each)[1]);
  const ofCapacity = (each) => each.capacity_tokens && h("span.dim", ` / ${count(each.capacity_tokens)}`);
  return [
    ["Endpoint", "bare", "", (each) => [name(shortUrl(each.url), [each.url, each.version].filter(Boolean).join("\n")), each.pairing && [" ", h("span.dim", name(each.pairing))]]],
    ["Health", "bare", "", status],
    ["Requests", "number", "Booked legs, and those that wait for this endpoint",
      (each) => [count(each.inflight_requests), each.queued_requests > 0 && h("span.warn", ` +${count(each.queued_requests)}`)]],
    ["Token load", "", prefill ? "Booked tokens. The bar is the time left to compute them, over the TTFT target" : "Booked tokens, of the KV capacity",
      (each) => gauge(role, load(each), h("span", count(each.inflight_tokens), !prefill && ofCapacity(each)))],
    ["Cache", "number", "Prompt tokens that routing believes it holds, and can hold. A plus means that only the GPU's part is known", cache],
    prefill
      ? ["Tokens/s", "number", "Routing's estimate of its prefill speed", (each) => count(each.tokens_per_s)]
      : ["Per token", "number", "Its recent time per output token", (each) => duration(each.tpot_s)],
  ];
}
