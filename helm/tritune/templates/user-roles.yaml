{{- if .Values.userRoles.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "tritune.globalName" . }}-view
  labels:
    {{- include "tritune.labels" (list . "users") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: {{ .Values.userRoles.aggregate | quote }}
rules:
  - {apiGroups: [tritune.dev], resources: [profilejobs, profiletrials, profilecomparisons], verbs: [get, list, watch]}
  # Only where the role is bound for the whole cluster.
  - {apiGroups: [tritune.dev], resources: [profilepolicies], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "tritune.globalName" . }}-edit
  labels:
    {{- include "tritune.labels" (list . "users") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: {{ .Values.userRoles.aggregate | quote }}
# Neither a status nor a trial can be written, so no result can be forged.
rules:
  - apiGroups: [tritune.dev]
    resources: [profilejobs, profilecomparisons]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - {apiGroups: [tritune.dev], resources: [profiletrials], verbs: [get, list, watch, delete, deletecollection]}
{{- end }}
