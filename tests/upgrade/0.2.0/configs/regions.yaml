# The same file in every region:
#   PDPROXY_REGION=eu REGION_KEY=... pdproxy serve --config config/regions.yaml
host: 0.0.0.0
regions:
  us: {url: "https://us.llm.example.com", weight: 2}
  eu: https://eu.llm.example.com
  ap: https://ap.llm.example.com
region_keys: ${REGION_KEY}
outage_wait_s: 1  # If this region's engines are down, soon try another region instead of waiting.

prefill: [dns+http://prefill:8000]
decode: [dns+http://decode:8000]
