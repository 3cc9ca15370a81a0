# Tells Argo CD the health of tritune's resources. It is a patch, for kustomize or for:
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file health.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.tritune.dev_ProfileJob: &check |
    -- Reads the conditions as kstatus does. It needs none of the libraries that useOpenLibs opens.
    if obj.metadata.deletionTimestamp then
      return {status = "Progressing", message = "Being deleted."}
    end
    local status = obj.status or {}
    -- Just after an edit, the status still speaks of the last spec.
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The operator has not picked up this spec yet."}
    end

    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local function holds(name)
      return conditions[name] ~= nil and conditions[name].status == "True"
    end
    local function health(word, name)
      local condition = conditions[name]
      return {status = word, message = condition and condition.reason .. ": " .. condition.message}
    end

    if holds("Reconciling") then return health("Progressing", "Reconciling") end
    if holds("Stalled") then return health("Degraded", "Stalled") end
    if holds("Ready") then return health("Healthy", "Ready") end
    return health(status.phase == "Suspended" and "Suspended" or "Progressing", "Ready")
  resource.customizations.health.tritune.dev_ProfilePolicy: *check
  resource.customizations.health.tritune.dev_ProfileComparison: *check
