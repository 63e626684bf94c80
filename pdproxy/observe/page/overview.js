// The top of the page: the headline, the problems and the tiles. They cover every replica that reports.

const PHASES = ["waiting", "prefill", "handover"];

const goal = (seconds) => duration(seconds).replace(/(\.0+)? /, "\u00a0");
const since = (seconds) => `since ${clock(seconds).slice(0, 5)}, for ${age(seconds)}`;
const problem = ({ level, text, since_s }) => h(`p.problem.${level}`, text, since_s != null && h("span.dim", ` (${since(since_s)})`));

function badges({ ledger, regions, version }, { coverage, replicas }) {
  const names = replicas.map((each) => `${each.name}: ${each.silent_s ? "silent" : `${each.open_requests} open`}`).join("\n");
  const redis = h(`span.badge.dot.${ledger.state === "connected" ? "good" : "warn"}`, `Redis ${ledger.state}`);
  return [
    h(`span.badge.${coverage.complete ? "" : "warn"}`, { title: names }, coverage.complete ? plural(coverage.replicas, "replica") : `News from ${scope(coverage)}`),
    ledger.backend === "redis" ? redis : h("span.badge", "Ledger in memory"),
    ...regions.map((each) => h(`span.badge.dot.${each.healthy ? "good" : "bad"}`, { title: each.url }, `Region ${each.name}`)),
    h("span.dim", `version ${version}`),
  ];
}

/** The replicas that still report, in words. */
function scope({ complete, replicas }) {
  if (!complete) return replicas === 1 ? "only this replica" : `only ${replicas} replicas`;
  return { 1: "the one replica", 2: "both replicas" }[replicas] ?? `all ${replicas} replicas`;
}

function tiles(state, { summary, history, pools, coverage, open_requests: open }) {
  const span = age(history.step_s * history.requests_per_s.length);
  const failed = sum(Object.values(summary.failures));
  const latency = (title, name) => latencyTile(title, summary[`${name}_s`], history[`${name}_p90_s`],
    [...state.pools, ...(state.old_router ? [{ ...state.old_router, name: "(old router)" }] : [])].map((pool) => [pools[pool.name]?.[`${name}_s`].p90, pool[`${name}_target_s`]]));
  return [
    h("div.tiles",
      tile("Requests", count(summary.requests_per_s), `a second, ${count(open)} open`,
        [`${count(summary.output_tokens_per_s)} output tokens a second`, failed > 0 && h("span.bad", ` · ${count(failed)}\u00a0failed`)],
        sparkline(history.requests_per_s, "Requests a second")),
      latency("Time to first token", "ttft"),
      latency("Time per token", "tpot"),
      hitsTile(summary, history),
      queueTile(state, summary.mean_phases_s)),
    h("p.note", `These figures cover the ${plural(summary.requests, "request")} of the last 5 minutes, with news from ${scope(coverage)}. ` +
      `Lines show the last ${span}. A dash means unknown.`),
  ];
}

function tile(title, figure, unit, detail, chart, tone = "") {
  return h("section.card.tile", h("h2", title), h(`p.figure.${tone}`, h("b", figure), unit), h("p.dim", detail), chart);
}

/** `pools` has each pool's own p90 and target. A pool is judged only against its own target. */
function latencyTile(title, { p50, p90, p99 }, history, pools) {
  const targets = new Set(pools.map(([, target]) => target));
  const target = targets.size === 1 ? pools[0][1] : undefined;
  const over = pools.filter(([own, itsTarget]) => own > itsTarget).length;
  const unit = target ? `p90, target\u00a0${goal(target)}` : over ? `p90, ${plural(over, "pool")} over target` : "p90, targets differ by pool";
  return tile(title, duration(p90), unit, `p50 ${duration(p50)} · p99 ${duration(p99)}`,
    sparkline(history, `${title}, p90`, { target }), over ? "warn" : "");
}

function hitsTile({ requests, failed, with_cached_tokens: known, with_session: sessions, hit_ratio: ratio }, history) {
  let detail = requests ? `${percent(sessions / requests)} come with a session` : "No recent requests";
  if (known < 0.9 * (requests - failed)) detail = known ? `Known for ${count(known)} of ${count(requests)} requests` : "No answer reported its cached tokens";
  return tile("Cache hits", percent(ratio), ratio == null ? "unknown" : "of prompt tokens", detail,
    sparkline(history.hit_ratio, "Cache hits", { top: 1 }));
}

function queueTile(state, means) {
  const tokens = sum(state.pools.map((pool) => pool.queued_tokens));
  const phases = Object.fromEntries(PHASES.map((phase) => [phase, means[phase]]));
  return tile("Queue", count(state.queued_requests), `${state.queued_requests === 1 ? "request" : "requests"}, ${count(tokens)} tokens`,
    "Mean path to a first token", [phaseBar(phases), h("p.legend", phaseKeys(phases))]);
}

/** `phases` maps each phase's name to its seconds. */
function phaseBar(phases, whole = sum(Object.values(phases))) {
  return bar(...Object.entries(phases).map(([phase, seconds]) => [phase, seconds / whole]));
}

const phaseKeys = (phases) => Object.entries(phases).map(([phase, seconds]) => h(`span.key.${phase}`, `${phase} ${duration(seconds)}`));
