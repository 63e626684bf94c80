{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "pdproxy.account" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "pdproxy.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $config := include "pdproxy.config" . | fromYaml }}
{{- $namespaces := dict }}
{{- range $pool := ($config.pools | default (dict "default" $config)) }}
  {{- if pick $pool "prefill_selector" "decode_selector" "unsplit_selector" }}
    {{- $_ := set $namespaces ($pool.kubernetes_namespace | default $config.kubernetes_namespace | default $.Release.Namespace) true }}
  {{- end }}
{{- end }}
{{- range $namespace, $_ := $namespaces }}
{{- $everywhere := eq $namespace "*" }}
{{- $kind := ternary "ClusterRole" "Role" $everywhere }}
{{- $name := printf "%s-%s" $.Release.Namespace (include "pdproxy.name" $) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if not $everywhere }}
  namespace: {{ $namespace }}
  {{- end }}
  labels: {{- include "pdproxy.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if not $everywhere }}
  namespace: {{ $namespace }}
  {{- end }}
  labels: {{- include "pdproxy.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "pdproxy.account" $ }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
