# A decode engine that spans two nodes, in place of the decode Deployment of engines.yaml. It needs the
# LeaderWorkerSet controller. Each pod runs eight data-parallel ranks, on ports 8000 to 8007, and
# pdproxy makes each rank an endpoint. Write the prefill engine the same way, with kv_producer.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: decode-wide}
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels: {app: engine, role: decode, pdproxy/group: wide}
      spec:
        enableServiceLinks: false
        terminationGracePeriodSeconds: 330
        containers:
          - name: vllm
            image: vllm/vllm-openai:v0.32.0
            command: [sh, -c, 'exec "$@" --data-parallel-start-rank=$((8 * LWS_WORKER_INDEX))', sh]
            args:
              - vllm
              - serve
              - Qwen/Qwen3-235B-A22B
              - --port=8000
              - --enable-expert-parallel
              - --data-parallel-multi-port-external-lb
              - --data-parallel-size=16
              - --data-parallel-size-local=8
              - --data-parallel-address=$(LWS_LEADER_ADDRESS)
              - --data-parallel-supervisor-port=9256
              - --enable-prompt-tokens-details
              - --enable-auto-tool-choice
              - --tool-call-parser=hermes
              - --reasoning-parser=qwen3
              - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
            env:
              - name: VLLM_NIXL_SIDE_CHANNEL_HOST
                valueFrom: {fieldRef: {fieldPath: status.podIP}}
            readinessProbe:
              httpGet: {path: /health, port: 9256}  # The supervisor answers for all the pod's ranks.
              periodSeconds: 2
              timeoutSeconds: 5
            lifecycle:
              preStop:
                exec: {command: [sleep, "300"]}
            resources:
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory}
