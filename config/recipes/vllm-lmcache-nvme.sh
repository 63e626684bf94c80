#!/bin/sh
# vLLM with Mooncake between the roles, and LMCache keeping prefill's KV in host memory and on NVMe.
# Front it with: pdproxy serve --engine vllm-mooncake --prefill http://P:8000 8998 --decode http://D:8000
set -eu
MODEL="${MODEL:-Qwen/Qwen3-32B}"
NVME="${NVME:-/mnt/nvme/kv}"

case "${1:-}" in
  prefill)
    export VLLM_MOONCAKE_BOOTSTRAP_PORT=8998
    export LMCACHE_CHUNK_SIZE=256 LMCACHE_LOCAL_CPU=true LMCACHE_MAX_LOCAL_CPU_SIZE=128  # GB
    export LMCACHE_LOCAL_DISK="file://$NVME/" LMCACHE_MAX_LOCAL_DISK_SIZE=2000
    exec vllm serve "$MODEL" --port 8000 --enable-prompt-tokens-details \
      --tensor-parallel-size 2 \
      --kv-transfer-config '{"kv_connector": "MultiConnector", "kv_role": "kv_producer",
        "kv_connector_extra_config": {"connectors": [
          {"kv_connector": "MooncakeConnector", "kv_role": "kv_producer"},
          {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}]}}'
    ;;
  decode)
    exec vllm serve "$MODEL" --port 8000 --enable-prompt-tokens-details \
      --tensor-parallel-size 2 \
      --kv-transfer-config '{"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"}'
    ;;
  *)
    echo "usage: $0 prefill|decode" >&2
    exit 2
    ;;
esac
