{{- /* `helm test` runs `tritune doctor` in a pod, with an account that is there only during the test. */}}
{{- $name := printf "%s-test" (include "tritune.name" .) }}
{{- $home := .Release.Namespace }}
{{- /* Where the chart is known to let a job run. */}}
{{- $listed := .Values.watchNamespaces | default (.Values.networkPolicy.enabled | ternary .Values.networkPolicy.namespaces list) }}
{{- $target := or (not $listed) (has $home $listed) | ternary $home (first $listed) }}
{{- $labels := include "tritune.labels" (list . "test") | fromYaml }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $name "namespace" $home "labels" $labels "annotations" $hook | toYaml | nindent 2 }}
{{- range $namespace := list $home $target | uniq }}
{{- /* `helm test --logs` asks for a pod of each hook's name, so all have the pod's. */}}
{{- $metadata := dict "name" $name "namespace" $namespace "labels" $labels "annotations" $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  {{- if eq $namespace $home }}
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- end }}
  {{- if eq $namespace $target }}
  - {apiGroups: [tritune.dev], resources: [profilejobs], verbs: [create, get, delete]}
  - {apiGroups: [tritune.dev], resources: [profiletrials], verbs: [list]}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
  # The admission policy asks a job's author for the right to create pods.
  - {apiGroups: [""], resources: [configmaps, pods], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [localsubjectaccessreviews], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $home | quote }}}
{{- end }}
{{- /* Of this job, the doctor takes only what lets its own test job's pods start where the operator's does. */}}
{{- $server := dict "resources" (dict "requests" (dict "cpu" "100m" "memory" "256Mi") "limits" (dict "cpu" 1 "memory" "1Gi" "nvidia.com/gpu" 0)) }}
{{- $_ := set $server "tolerations" (append .Values.tolerations (dict "key" .Values.defaults.gpuResource "operator" "Exists")) }}
{{- if eq $home $target }}{{ $_ := set $server "imagePullSecrets" .Values.imagePullSecrets }}{{ end }}
{{- $spec := dict "repository" (dict "path" "/models") "models" (list (dict "name" "any")) "server" $server }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ $home | quote }}
  labels: {{- merge (dict "sidecar.istio.io/inject" "false") $labels | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: test
    # It stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation
    linkerd.io/inject: disabled
    tritune.dev/job: {{ dict "apiVersion" "tritune.dev/v1alpha1" "kind" "ProfileJob" "metadata" (dict "name" "any") "spec" $spec | toJson | quote }}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  {{- include "tritune.podSettings" . | nindent 2 }}
  containers:
    - name: doctor
      image: {{ include "tritune.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [tritune, doctor, /etc/tritune/job.json, --namespace, {{ $target | quote }}, --operator-namespace, {{ $home | quote }}]
      resources: {{ toJson .Values.resources }}
      securityContext: {{- include "tritune.containerSecurity" . | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: job, mountPath: /etc/tritune, readOnly: true}
  volumes:
    - name: job
      downwardAPI:
        items:
          - {path: job.json, fieldRef: {fieldPath: "metadata.annotations['tritune.dev/job']"}}
