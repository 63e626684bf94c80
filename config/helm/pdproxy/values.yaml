# docs/deploy.md explains how these values work together.

image:
  # Build the image from the project's Dockerfile, push it, and name it here. There is no public image.
  repository: ""
  # The chart's appVersion when empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# pdproxy's own settings, as in docs/configuration.md. Running pods reload most of them.
# The chart sets the listeners, redis_url and usage_file. Keep secrets out of here.
config:
  # Without `pools` or a list of endpoints, the pods with these labels are the engines:
  #   prefill_selector: [app=engine, role=prefill]
  #   decode_selector: [app=engine, role=decode]
  drain_timeout_s: 600

# The name of a Secret of yours. Each of its keys becomes an environment variable, such as
# PDPROXY_API_KEYS, PDPROXY_ADMIN_TOKEN or PDPROXY_ENGINE_API_KEY. `config` can refer to any as ${NAME}.
existingSecret: ""

# A route, or a Service of a type other than ClusterIP, is published only with client keys.
# Set this if anyone may use the models, or if a gateway in front checks keys.
allowAnonymous: false

redis:
  # Run one Redis for this release.
  bundled: true
  image: redis:7.4
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  # Keep stored responses, usage totals and the admin API's changes on a volume, which outlives the release.
  persistence:
    enabled: true
    size: 8Gi
    storageClass: ""
  # Let only this release's proxies connect to it. It has no password.
  networkPolicy: true
  # With `bundled: false`, give either the URL, or a Secret that holds a URL with a password in it.
  url: ""
  urlSecret:
    name: ""
    key: url

usage:
  # Keep the usage file, which has a billing record for every request, on a lasting volume.
  enabled: false
  # Each replica gets a volume of this size, and the proxies run as a StatefulSet.
  size: 20Gi
  storageClass: ""
  # Or name one ReadWriteMany claim for all replicas, and they run as a Deployment.
  existingClaim: ""

serviceAccount:
  create: true
  # The release's name when empty.
  name: ""
  annotations: {}

rbac:
  # Let the account list and watch pods in the namespaces that `config` names.
  create: true

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# A stopping pod keeps serving this long before it drains, while balancers learn that it is going.
shutdownDelaySeconds: 5

disruptionBudget:
  enabled: true
  maxUnavailable: 1

resources:
  requests: {cpu: "1", memory: 1Gi}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# An HTTPRoute of the Gateway API.
route:
  enabled: false
  # The Gateways to attach to, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []

# Scale the engines with KEDA, on pdproxy_saturation_ratio. Prometheus must scrape the proxies.
autoscaling:
  enabled: false
  prometheusUrl: ""
  pool: default
  # The saturation figure is averaged over this long.
  window: 5m
  # A role grows while its saturation is above `saturation`, shrinks while it is below `low`, and holds
  # still in between. A role is scaled only if its target has a name.
  roles:
    prefill:
      target: {apiVersion: apps/v1, kind: Deployment, name: prefill}
      min: 1
      max: 8
      low: 0.05
      saturation: 0.3
    decode:
      target: {apiVersion: apps/v1, kind: Deployment, name: decode}
      min: 1
      max: 8
      low: 0.35
      saturation: 0.7
  # A new engine starts cold and a removed one loses its cache, so each step waits for the last to take effect.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 120
      policies:
        - {type: Percent, value: 50, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies:
        - {type: Pods, value: 1, periodSeconds: 900}
