{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- range $name, $role := $scaling.roles }}
{{- if dig "target" "name" "" $role }}
{{- $series := printf "pdproxy_saturation_ratio{namespace=%q, service=\"%s-admin\", pool=%q, role=%q}" $.Release.Namespace (include "pdproxy.name" $) $scaling.pool $name }}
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
        query: {{ printf "max(avg_over_time(%s[%s]))" $series $scaling.window | quote }}
        threshold: {{ required (printf "Set autoscaling.roles.%s.saturation." $name) $role.saturation | quote }}
        # Missing data is an error, which holds the size. Read as 0, it would remove engines.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- end }}
