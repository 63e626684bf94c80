{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "pdproxy.metadata" (list . "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "pdproxy.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      # The operator adds a label named `endpoint`, which would displace the one that names the engine.
      honorLabels: true
      relabelings:
        - {action: labeldrop, regex: endpoint}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "pdproxy.metadata" (list . "" .Values.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pdproxy.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  pdproxy.json: {{ .Files.Get "files/grafana-dashboard.json" | toJson }}
{{- end }}
