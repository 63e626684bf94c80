#!/bin/sh
# SGLang with HiCache: GPU, then host memory, then a Mooncake store that spills to NVMe.
# Front it with: pdproxy serve --engine sglang --prefill http://P:30000 --decode http://D:30000
set -eu
MODEL="${MODEL:-Qwen/Qwen3-32B}"
NVME="${NVME:-/mnt/nvme/kv}"

case "${1:-}" in
  store)
    exec mooncake_master --rpc_port=50051 --enable_offload=true
    ;;
  prefill)
    : "${STORE_IP:?set STORE_IP to the address of the machine that runs the store}"
    : "${HOST_IP:?set HOST_IP to the address at which the other engines reach this one}"
    exec python3 -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 --port 30000 \
      --disaggregation-mode prefill --disaggregation-transfer-backend mooncake --enable-cache-report \
      --tp-size 2 --page-size 64 \
      --enable-hierarchical-cache --hicache-ratio 4 --hicache-write-policy write_through \
      --hicache-mem-layout page_first --hicache-storage-backend mooncake \
      --hicache-storage-backend-extra-config "{
        \"master_server_address\": \"$STORE_IP:50051\", \"metadata_server\": \"P2PHANDSHAKE\",
        \"local_hostname\": \"$HOST_IP\", \"protocol\": \"rdma\", \"global_segment_size\": \"64gb\",
        \"enable_ssd_offload\": true, \"ssd_offload_path\": \"$NVME\"}"
    ;;
  decode)
    exec python3 -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 --port 30000 \
      --disaggregation-mode decode --disaggregation-transfer-backend mooncake --enable-cache-report \
      --tp-size 2 --page-size 64
    ;;
  *)
    echo "usage: $0 store|prefill|decode" >&2
    exit 2
    ;;
esac
