# Two replicas that find the engines of their namespace by label, and the Redis that they share.
#   kubectl create secret generic pdproxy --from-literal=PDPROXY_API_KEYS=... --from-literal=PDPROXY_ADMIN_TOKEN=...
#   kubectl apply -f config/kubernetes/pdproxy.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: pdproxy}
data:
  pdproxy.yaml: |
    host: 0.0.0.0
    admin_host: 0.0.0.0
    redis_url: redis://pdproxy-redis:6379/0
    engine: vllm
    prefill_selector: [app=engine, role=prefill]
    decode_selector: [app=engine, role=decode]
    kubernetes_port: 8000
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pdproxy}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: pdproxy}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pdproxy}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pdproxy}
subjects:
  - {kind: ServiceAccount, name: pdproxy}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pdproxy}
spec:
  replicas: 2
  selector:
    matchLabels: {app: pdproxy}
  template:
    metadata:
      labels: {app: pdproxy}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      serviceAccountName: pdproxy
      enableServiceLinks: false
      terminationGracePeriodSeconds: 610  # Longer than drain_timeout_s.
      containers:
        - name: pdproxy
          image: pdproxy:latest  # Build it from the Dockerfile, and push it to your registry.
          command: [pdproxy, serve, --config, /etc/pdproxy/pdproxy.yaml]
          envFrom:
            - secretRef: {name: pdproxy}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 29000}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 1
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: config, mountPath: /etc/pdproxy}  # With subPath, changes would not arrive.
      volumes:
        - name: config
          configMap: {name: pdproxy}
---
apiVersion: v1
kind: Service
metadata: {name: pdproxy}
spec:
  selector: {app: pdproxy}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: pdproxy}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pdproxy}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pdproxy-redis}
spec:
  strategy: {type: Recreate}  # Two at once would split the replicas between them.
  selector:
    matchLabels: {app: pdproxy-redis}
  template:
    metadata:
      labels: {app: pdproxy-redis}
    spec:
      containers:
        - name: redis
          image: redis:7
          args: [--save, ""]
---
apiVersion: v1
kind: Service
metadata: {name: pdproxy-redis}
spec:
  selector: {app: pdproxy-redis}
  ports:
    - port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: pdproxy-redis}
spec:
  podSelector:
    matchLabels: {app: pdproxy-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: pdproxy}
