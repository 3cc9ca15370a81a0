{{/* What the operator's pod and Prometheus's have in common. */}}
{{- define "tritune.podSettings" -}}
enableServiceLinks: false
{{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
{{- /* OpenShift assigns the ids, and refuses a pod that names others. */}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- range $id := list "runAsUser" "runAsGroup" "fsGroup" }}
{{- if eq (get $security $id | toString) "65532" }}{{ $_ := unset $security $id }}{{ end }}
{{- end }}
{{- end }}
securityContext: {{ toJson $security }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tritune.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
