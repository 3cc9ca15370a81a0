{{/*
A role and its binding in each of `namespaces`, or one for the whole cluster if there are none.
Takes a dict of root, component, name, account, namespaces and rules.
*/}}
{{- define "tritune.grant" -}}
{{- range $namespace := .namespaces | default (list "") }}
{{- $kind := ternary "Role" "ClusterRole" (ne $namespace "") }}
{{- $metadata := dict "name" $.name "labels" (include "tritune.labels" (list $.root $.component) | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- $.rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.account }}, namespace: {{ $.root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
