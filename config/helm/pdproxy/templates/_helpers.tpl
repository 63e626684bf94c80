{{/* Short enough to leave room for a suffix, and for what a StatefulSet adds in its labels. */}}
{{- define "pdproxy.name" -}}
{{- ternary .Release.Name (printf "%s-pdproxy" .Release.Name) (contains "pdproxy" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "pdproxy.account" -}}
{{- .Values.serviceAccount.name | default (include "pdproxy.name" .) -}}
{{- end -}}

{{- define "pdproxy.selector" -}}
app.kubernetes.io/name: pdproxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pdproxy.redisSelector" -}}
app.kubernetes.io/name: pdproxy-redis
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pdproxy.labels" -}}
{{ include "pdproxy.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes the root, a suffix for the name, and further labels. */}}
{{- define "pdproxy.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "pdproxy.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- merge (dict) (index . 2) (include "pdproxy.labels" $root | fromYaml) | toYaml | nindent 2 }}
{{- end -}}

{{- define "pdproxy.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* The config file: the user's settings, and those that must agree with the pod. */}}
{{- define "pdproxy.config" -}}
{{- $config := dict -}}
{{- range $name, $value := .Values.config -}}
  {{- /* pdproxy forgives letter case and dashes in a name, so the chart must too. */ -}}
  {{- $plain := lower $name | replace "-" "_" -}}
  {{- if or (ne $plain $name) (not (hasKey $config $plain)) -}}
    {{- $_ := set $config $plain $value -}}
  {{- end -}}
{{- end -}}
{{- $instead := dict "host" "service" "port" "service.port" "admin_host" "service" "admin_port" "service" "redis_url" "redis" "usage_file" "usage" -}}
{{- range $name, $value := $instead -}}
  {{- if hasKey $config $name -}}
    {{- fail (printf "The chart sets config.%s itself. Remove it, and see `%s` in values.yaml." $name $value) -}}
  {{- end -}}
{{- end -}}
{{- $sources := pick $config "pools" "prefill" "decode" "unsplit" "unsplit_selector" "start_empty" -}}
{{- if not $sources -}}
  {{- $config = merge $config (dict "prefill_selector" (list "app=engine" "role=prefill") "decode_selector" (list "app=engine" "role=decode")) -}}
{{- end -}}
{{- $_ := merge $config (dict "host" "0.0.0.0" "port" 8000 "admin_host" "0.0.0.0" "admin_port" 29000) -}}
{{- $redis := .Values.redis -}}
{{- if ne 1 (len (compact (list $redis.bundled $redis.url $redis.urlSecret.name))) -}}
  {{- fail "Choose exactly one Redis: redis.bundled=true, or redis.bundled=false with redis.url or redis.urlSecret.name." -}}
{{- else if contains "@" $redis.url -}}
  {{- fail "redis.url would show its password in a ConfigMap. Put the URL in a Secret, and set redis.urlSecret.name." -}}
{{- else if not $redis.urlSecret.name -}}
  {{- $_ := set $config "redis_url" ($redis.url | default (printf "redis://%s-redis:6379/0" (include "pdproxy.name" .))) -}}
{{- end -}}
{{- if .Values.usage.enabled -}}
  {{- /* A file for each pod, because not every shared volume supports locks. */ -}}
  {{- $_ := set $config "usage_file" "/var/lib/pdproxy/usage-${POD_NAME}.jsonl" -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}
