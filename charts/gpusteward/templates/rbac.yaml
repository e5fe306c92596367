{{- range $component := list "controller" "agent" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpusteward-{{ $component }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "gpusteward.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpusteward-{{ $component }}
  labels:
    {{- include "gpusteward.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "gpusteward-{{ $component }}"}
subjects:
  - {kind: ServiceAccount, name: gpusteward-{{ $component }}, namespace: "{{ $.Release.Namespace }}"}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpusteward-agent
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
rules:
  - {apiGroups: [gpusteward.io], resources: [gpunodes], verbs: [list, watch]}
  - {apiGroups: [gpusteward.io], resources: [gpunodes/status], verbs: [update]}
  # Only for GPUs that are offered through DRA.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpusteward-controller
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
rules:
  - {apiGroups: [gpusteward.io], resources: [gpupolicies, gpuprofiles], verbs: [list, watch]}
  - {apiGroups: [gpusteward.io], resources: [gpupolicies/status, gpuprofiles/status], verbs: [patch]}
  - {apiGroups: [gpusteward.io], resources: [gpunodes], verbs: [list, watch, create, patch, delete]}
  # Labels and our own taints; then conditions and early capacity.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # Events about Nodes go to the default namespace, and those about pods to their own.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Whether agents are alive; emptying GPUs; healing.deleteRejectedPods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # healing.forceAfter, and a driver's pod that has stalled.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpusteward-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
rules:
  # The agent's and the operands', whose names the policy chooses.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch, create, patch, delete]}
  # To pull a driver's image before its node is emptied.
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  # The vendors' configs, and the copy that each build of a user's own driver mounts.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [default-vgpu-devices-config]
    verbs: [create, patch, delete]
  # Its own Deployment owns the DaemonSets but the drivers', so that uninstalling removes the agents.
  - {apiGroups: [apps], resources: [deployments], resourceNames: [gpusteward-controller], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpusteward], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpusteward-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpusteward-controller}
subjects:
  - {kind: ServiceAccount, name: gpusteward-controller, namespace: "{{ .Release.Namespace }}"}
---
# RBAC cannot tie an agent to one GPUNode. Its pod's token names the node, and this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpusteward-agent
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpusteward.io], apiVersions: ["*"], resources: [gpunodes/status], operations: [UPDATE]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpusteward-agent"
  validations:
    - expression: >-
        request.name in
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may report only on the node that its pod runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpusteward-agent
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
spec: {policyName: gpusteward-agent, validationActions: [Deny]}
---
# The same for its ResourceSlices. A pool of another node's name would block that node's devices.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpusteward-agent-slices
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpusteward-agent"
  variables:
    - name: nodes
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    # The fields that are checked cannot be changed, so either object tells.
    - name: spec
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
  validations:
    - expression: >-
        variables.spec.driver == "gpusteward.io" && variables.nodes.exists(node,
        variables.spec.?nodeName.orValue("") == node &&
        (variables.spec.pool.name + "/").startsWith(node + "/"))
      message: an agent may change only gpusteward's slices of the node that its pod runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpusteward-agent-slices
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
spec: {policyName: gpusteward-agent-slices, validationActions: [Deny]}
