// Why prompt tokens were not found in a cache: over time, and for each tenant.

const CAUSES = ["new_turn", "new_conversation", "tools_changed", "system_prompt_changed", "history_changed",
  "evicted", "moved", "moved_or_evicted", "restarted", "flushed"];
const MOST_TENANTS = 10;
const FEWEST_COLUMNS = 24;

const isLoss = (cause) => !cause.startsWith("new_");

function missesCard({ summary, history }) {
  const steps = history.misses;
  const causes = CAUSES.filter((cause) => steps.some((step) => step[cause]) || Object.values(summary.misses).some((own) => own[cause]));
  if (!causes.length) return null;
  const lost = (own) => sum(causes.filter(isLoss).map((cause) => own[cause]));
  const tenants = Object.entries(summary.misses).toSorted(([, a], [, b]) => lost(b) - lost(a));
  const columns = [
    ["Tenant", "bare", "", ([tenant]) => name(tenant || (tenants.length > 1 ? "no tenant" : "all clients"))],
    ...causes.map((cause) => [words(cause), "number", "", ([, own]) => h(`span.${own[cause] && isLoss(cause) ? "warn" : ""}`, count(own[cause] ?? 0))]),
  ];
  return h("section.card", { id: "misses" },
    h("div.heading", h("h2", "Why the cache missed"), h("span.dim", "Prompt tokens that were computed. The grey ones had to be.")),
    missesChart(history, causes),
    h("p.legend", causes.map((cause) => h(`span.key.${cause}`, words(cause)))),
    tenants.length > 0 && table(columns, tenants.slice(0, MOST_TENANTS)),
    h("p.dim", `The table covers the last 5 minutes${tenants.length > MOST_TENANTS ? `, and the ${MOST_TENANTS} of ${tenants.length} tenants that lost most` : ""}.`));
}

function missesChart({ misses, step_s, ended_s_ago }, causes) {
  const steps = [...Array(Math.max(0, FEWEST_COLUMNS - misses.length)).fill({}), ...misses];
  const highest = Math.max(1, ...steps.map((step) => sum(Object.values(step))));
  const began = (index) => clock(ended_s_ago + (steps.length - index) * step_s);
  const column = (step, index) => h("span",
    { title: [began(index), ...Object.entries(step).map(([cause, tokens]) => `${words(cause)}: ${count(tokens)}`)].join("\n") },
    causes.filter((cause) => step[cause]).map((cause) => h(`i.${cause}`, { style: `height: ${(100 * step[cause] / highest).toFixed(1)}%` })));
  return [
    h("div.columns", { role: "img", "aria-label": "Tokens computed, by cause and time" }, steps.map(column)),
    h("p.ticks", [0, 0.5, 1].map((share) => h("span", began(share * steps.length)))),
  ];
}
