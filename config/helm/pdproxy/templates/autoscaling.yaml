{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- range $name, $role := $scaling.roles }}
{{- if dig "target" "name" "" $role }}
{{- $series := printf "pdproxy_saturation_ratio{namespace=%q, service=\"%s-admin\", pool=%q, role=%q}" $.Release.Namespace (include "pdproxy.name" $) $scaling.pool $name }}
{{- $figure := printf "max(avg_over_time(%s[%s]))" $series $scaling.window }}
{{- $missing := printf "Set `low` and `saturation` in autoscaling.roles.%s." $name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "pdproxy.metadata" (list $ (printf "-%s" $name) dict) | nindent 2 }}
spec:
  scaleTargetRef: {{- toYaml $role.target | nindent 4 }}
  minReplicaCount: {{ $role.min | default 1 }}
  maxReplicaCount: {{ required (printf "Set autoscaling.roles.%s.max." $name) $role.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $scaling.behavior | nindent 8 }}
  triggers:
    - type: prometheus
      # The figure is already a ratio for the whole role, so it must not be divided among the pods.
      metricType: Value
      metadata:
        serverAddress: {{ required "Set autoscaling.prometheusUrl to the Prometheus that scrapes pdproxy." $scaling.prometheusUrl }}
        # This is exactly 1 between the two limits. With a single threshold the size would swing.
        query: {{ printf "%s / clamp(%s, %v, %v)" $figure $figure (required $missing $role.low) (required $missing $role.saturation) | quote }}
        threshold: "1"
        # Missing data is an error, which holds the size. Read as 0, it would remove engines.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- end }}
