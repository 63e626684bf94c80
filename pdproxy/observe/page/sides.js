// The old router and the pools, or a pool's groups, side by side.

function sidesCard({ old_router }, { comparison }) {
  if (!comparison) return null;
  const failed = (side) => sum(Object.values(side.failures));
  const columns = [
    ["Side", "bare", "", (side) => [h("b", side.name), " ", h("span.dim", side.versions.join(", "))]],
    ["Servers", "number", "", (side) => count(side.servers)],
    ["Requests", "number", "", (side) => count(side.requests)],
    ["Answers/s per server", "number", "", (side) => count(side.requests_per_server_s)],
    ["Tokens/s per server", "number", "Output tokens", (side) => count(side.output_tokens_per_server_s)],
    ["Wait, mean", "number", "Until the first token, or the whole answer if it is not streamed", (side) => duration(side.wait_mean_s)],
    ["First token, p90", "number", "", (side) => duration(side.ttft_s.p90)],
    ["Per token, p90", "number", "", (side) => duration(side.tpot_s.p90)],
    ["Cache hits", "number", "", (side) => percent(side.hit_ratio)],
    ["Failed", "number", "", (side) => h(`span.${failed(side) ? "bad" : ""}`, count(failed(side)))],
    ["Failed attempts", "number", "Those that a retry made good count too", (side) => count(side.failed_attempts)],
    ["Client errors", "number", "", (side) => count(side.client_errors)],
  ];
  return h("section.card", { id: "sides" },
    h("div.heading", h("h2", "Side by side"), h("span.dim", `over the last ${age(comparison.seconds)}`),
      old_router && h("span.last.badge", `The pools get ${old_router.pool_percent}% of the sessions`)),
    table(columns, comparison.sides),
    comparison.notes.map((note) => h("p.verdict", note)));
}
