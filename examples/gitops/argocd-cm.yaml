# Merge this into Argo CD's own ConfigMap. One broken node leaves the policy Healthy. Settings that
# cannot work, and a halted rollout or remedy, make it Degraded. A profile is Progressing until its
# nodes reach it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
  namespace: argocd
data:
  resource.customizations.health.gpusteward.io_GPUPolicy: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "waiting for the controller"}
    end
    local message, halted = "", nil
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status ~= "True" and condition.type == "Ready" then
        local health = obj.kind == "GPUPolicy" and "Degraded" or "Progressing"
        return {status = health, message = condition.message}
      elseif condition.status ~= "True" and condition.type == "Settled" then
        message = condition.message
      elseif condition.status == "True" and condition.type == "Halted" then
        halted = {status = "Degraded", message = condition.message}
      end
    end
    return halted or {status = "Healthy", message = message}
  resource.customizations.health.gpusteward.io_GPUProfile: *health
