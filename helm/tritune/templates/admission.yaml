{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "tritune.globalName" . }}
# The operator starts pods for a ProfileJob, so its author must be someone who could have started them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "tritune.labels" (list . "admission") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [tritune.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [profilejobs, profilecomparisons]}
      - {apiGroups: [tritune.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [profilepolicies]}
  matchConditions:
    # The garbage collector, and whoever only labels a job, start nothing.
    - {name: spec-is-new, expression: "oldObject == null || object.spec != oldObject.spec"}
  validations:
    - expression: >-
        request.kind.kind != 'ProfilePolicy' || authorizer.group('').resource('pods').check('create').allowed()
      reason: Forbidden
      message: A ProfilePolicy runs pods anywhere, so creating or editing one needs the right to create pods in all namespaces.
    - expression: >-
        request.kind.kind != 'ProfileJob' ||
        authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: A ProfileJob runs pods, so creating or editing one needs the right to create pods in its namespace.
    - expression: >-
        request.kind.kind != 'ProfileComparison' ||
        authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: A ProfileComparison runs pods, so creating or editing one needs the right to create pods in its namespace.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "tritune.labels" (list . "admission") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- with .Values.watchNamespaces }}
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
  {{- end }}
{{- end }}
