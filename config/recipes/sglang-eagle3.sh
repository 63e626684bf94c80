#!/bin/sh
# SGLang with EAGLE-3. Both roles load the draft model, since its KV is transferred too.
# Front it with: pdproxy serve --engine sglang --prefill http://P:30000 --decode http://D:30000
set -eu
MODEL="${MODEL:-meta-llama/Llama-3.1-8B-Instruct}"
DRAFT="${DRAFT:-jamesliu1/sglang-EAGLE3-Llama-3.1-Instruct-8B}"

case "${1:-}" in
  prefill|decode)
    exec python3 -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 --port 30000 \
      --disaggregation-mode "$1" --disaggregation-transfer-backend mooncake --enable-cache-report \
      --dtype float16 --speculative-algorithm EAGLE3 --speculative-draft-model-path "$DRAFT" \
      --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
    ;;
  *)
    echo "usage: $0 prefill|decode" >&2
    exit 2
    ;;
esac
