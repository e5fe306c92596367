# Generated from src/gpusteward/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupolicies.gpusteward.io
spec:
  group: gpusteward.io
  scope: Cluster
  names:
    kind: GPUPolicy
    plural: gpupolicies
    singular: gpupolicy
    categories:
    - gpusteward
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Nodes
      type: integer
      jsonPath: .status.nodes
    - name: Ready-Nodes
      type: integer
      jsonPath: .status.readyNodes
    - name: Settled
      type: string
      jsonPath: .status.conditions[?(@.type=="Settled")].status
    - name: Halted
      type: string
      jsonPath: .status.conditions[?(@.type=="Halted")].status
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The cluster's GPU settings. There is one, named default.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The settings. Every one has a default.
            type: object
            properties:
              observeOnly:
                description: Check and report beside another operator. Offer nothing, and change nothing.
                type: boolean
                default: false
              nodeSelector:
                description: 'Labels that a node must have to be managed. Empty: every Linux node.'
                maxProperties: 16
                x-kubernetes-validations:
                - rule: self.all(key, key.matches(r'^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                  message: each key must be a label's, such as example.com/pool
                - rule: self.all(key, !(key in ['dcm.amd.com/gpu-config-profile-state', 'gpusteward.io/applied-mode',
                    'gpusteward.io/applied-profile', 'gpusteward.io/present', 'gpusteward.io/ready', 'gpusteward.io/state',
                    'nvidia.com/mig.config.state', 'nvidia.com/vgpu.config.state']) && !key.startsWith('gpusteward.io/model.')
                    && !key.startsWith('gpusteward.io/deploy.'))
                  message: cannot use a label that gpusteward sets, since no node would ever get it
                type: object
                additionalProperties:
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$
                  type: string
              nodeSelectorExpressions:
                description: A node must also match all of these to be managed.
                maxItems: 16
                type: array
                items:
                  description: As an entry of a label selector's matchExpressions.
                  type: object
                  properties:
                    key:
                      description: A label's key.
                      maxLength: 317
                      pattern: ^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                      x-kubernetes-validations:
                      - rule: '!(self in [''dcm.amd.com/gpu-config-profile-state'', ''gpusteward.io/applied-mode'',
                          ''gpusteward.io/applied-profile'', ''gpusteward.io/present'', ''gpusteward.io/ready'',
                          ''gpusteward.io/state'', ''nvidia.com/mig.config.state'', ''nvidia.com/vgpu.config.state''])
                          && !self.startsWith(''gpusteward.io/model.'') && !self.startsWith(''gpusteward.io/deploy.'')'
                        message: cannot be a label that gpusteward sets
                      type: string
                    operator:
                      description: NotIn also matches a node without the label.
                      enum:
                      - DoesNotExist
                      - Exists
                      - In
                      - NotIn
                      type: string
                    values:
                      description: For In and NotIn.
                      maxItems: 64
                      type: array
                      items:
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$
                        type: string
                  required:
                  - key
                  - operator
                  x-kubernetes-validations:
                  - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values)
                      > 0)
                    message: In and NotIn need values, and Exists and DoesNotExist take none
              defaultMode:
                enum:
                - container
                - vm-passthrough
                - vm-vgpu
                - ''
                description: 'The mode of a node with no mode label. Empty: as found.'
                type: string
              defaultProfile:
                description: The GPUProfile of a node with no profile label.
                maxLength: 63
                type: string
              allocation:
                description: 'How pods get a GPU whose rule does not say: by resource, or by claim.'
                enum:
                - devicePlugin
                - dra
                default: devicePlugin
                type: string
              hostPaths:
                description: Where things are on each node.
                type: object
                properties:
                  rootFS:
                    maxLength: 512
                    pattern: ^/
                    x-kubernetes-validations:
                    - rule: self.startsWith('/') && !self.contains('..') && !self.contains(':')
                      message: must be an absolute path without '..' or ':'
                    description: The root that holds the host's /sys, /dev and drivers.
                    type: string
                    default: /
                  driverRoot:
                    maxLength: 512
                    pattern: ^/
                    x-kubernetes-validations:
                    - rule: self.startsWith('/') && !self.contains('..') && !self.contains(':')
                      message: must be an absolute path without '..' or ':'
                    description: Where a driver container publishes its root, under rootFS.
                    type: string
                    default: /run/nvidia/driver
                  kubeletRoot:
                    maxLength: 512
                    pattern: ^/
                    x-kubernetes-validations:
                    - rule: self.startsWith('/') && !self.contains('..') && !self.contains(':')
                      message: must be an absolute path without '..' or ':'
                    description: The kubelet's --root-dir.
                    type: string
                    default: /var/lib/kubelet
                  devicePlugins:
                    maxLength: 512
                    pattern: ^/
                    x-kubernetes-validations:
                    - rule: self.startsWith('/') && !self.contains('..') && !self.contains(':')
                      message: must be an absolute path without '..' or ':'
                    description: The device plugin sockets. The kubelet does not move them with --root-dir.
                    type: string
                    default: /var/lib/kubelet/device-plugins
                  cdi:
                    maxLength: 512
                    pattern: ^/
                    x-kubernetes-validations:
                    - rule: self.startsWith('/') && !self.contains('..') && !self.contains(':')
                      message: must be an absolute path without '..' or ':'
                    description: A folder that the runtime reads CDI specs from.
                    type: string
                    default: /var/run/cdi
                  state:
                    maxLength: 512
                    pattern: ^/
                    x-kubernetes-validations:
                    - rule: self.startsWith('/') && !self.contains('..') && !self.contains(':')
                      message: must be an absolute path without '..' or ':'
                    description: The agent's own folder. It should survive a reboot.
                    type: string
                    default: /var/lib/gpusteward
                x-kubernetes-validations:
                - rule: '!has(self.state) || self.state != self.cdi && self.state != self.devicePlugins
                    && self.cdi != self.devicePlugins && !(''/'' in [self.state, self.cdi, self.devicePlugins])'
                  message: state, cdi and devicePlugins must be three different folders, none of them
                    /
                default: {}
              nvidia:
                description: Settings for NVIDIA GPUs.
                type: object
                properties:
                  injection:
                    description: How a container is given its GPUs. auto takes cdi if the runtime has
                      it and either nvidia-cdi-hook is installed or a device node has a group, and otherwise
                      native. envvar needs NVIDIA's runtime.
                    enum:
                    - auto
                    - cdi
                    - envvar
                    - native
                    default: auto
                    type: string
                  vgpuConfig:
                    description: vGPU layouts, which the label nvidia.com/vgpu.config chooses from.
                    type: object
                    properties:
                      name:
                        description: A ConfigMap in gpusteward's namespace.
                        maxLength: 253
                        type: string
                      default:
                        description: The config of a node whose label names none.
                        maxLength: 253
                        type: string
                    default: {}
                  migStrategy:
                    description: 'single: every instance is an nvidia.com/gpu. mixed: each is named after
                      its profile. auto: single where all are alike, else mixed. none: a pod gets all
                      of a GPU''s.'
                    enum:
                    - auto
                    - mixed
                    - none
                    - single
                    default: auto
                    type: string
                  migConfig:
                    description: MIG layouts, which the label nvidia.com/mig.config chooses from.
                    type: object
                    properties:
                      name:
                        description: A ConfigMap in gpusteward's namespace.
                        maxLength: 253
                        type: string
                      default:
                        description: The config of a node whose label names none.
                        maxLength: 253
                        type: string
                    default: {}
                  pluginConfig:
                    description: Sharing configs, which the label nvidia.com/device-plugin.config chooses
                      from.
                    type: object
                    properties:
                      name:
                        description: A ConfigMap in gpusteward's namespace.
                        maxLength: 253
                        type: string
                      default:
                        description: The config of a node whose label names none.
                        maxLength: 253
                        type: string
                    default: {}
                  rdma:
                    description: GPUDirect RDMA. With it, a GPU is offered only if a network card can
                      reach its memory.
                    type: object
                    properties:
                      enabled:
                        description: The driver waits for the network's, and RDMA is checked.
                        type: boolean
                        default: false
                      useHostMofed:
                        description: The network driver is installed on the host, and not brought by a
                          container.
                        type: boolean
                        default: false
                      method:
                        description: 'What must work: the nvidia-peermem module, DMA-BUF, or with auto
                          either.'
                        enum:
                        - auto
                        - dmabuf
                        - peermem
                        default: auto
                        type: string
                    default: {}
                default: {}
              amd:
                description: Settings for AMD GPUs.
                type: object
                properties:
                  resourceNaming:
                    description: 'single: every partition is an amd.com/gpu. mixed: each is named after
                      its modes. auto: single where all are alike, else mixed.'
                    enum:
                    - auto
                    - mixed
                    - single
                    default: auto
                    type: string
                  partitionConfig:
                    description: 'Partition profiles, which the label dcm.amd.com/gpu-config-profile chooses
                      from. With no name: default-dcm-config, if it exists.'
                    type: object
                    properties:
                      name:
                        description: A ConfigMap in gpusteward's namespace.
                        maxLength: 253
                        type: string
                      default:
                        description: The config of a node whose label names none.
                        maxLength: 253
                        type: string
                    default: {}
                default: {}
              intel:
                description: Settings for Intel GPUs.
                type: object
                properties:
                  byPath:
                    description: 'What a container gets of /dev/dri/by-path: its own entries, the folder,
                      or nothing.'
                    enum:
                    - all
                    - none
                    - single
                    default: single
                    type: string
                  monitoring:
                    description: 'A resource that gives every card to a monitor: one in all, or one for
                      each driver.'
                    enum:
                    - none
                    - single
                    - split
                    default: none
                    type: string
                  nodeAnnotation:
                    description: Describe the offered cards in the annotation bytetrade.io/node-intel-register.
                    type: boolean
                    default: false
                  sriovReport:
                    description: Of a GPU that has virtual functions, offer these, itself, or all.
                    enum:
                    - all
                    - pf
                    - vfs
                    default: vfs
                    type: string
                  allocationPolicy:
                    description: 'Which replicas a pod gets. balanced: of the least used card. packed:
                      of the fullest. none: in the kubelet''s order. auto: as balanced, but of different
                      cards if it can.'
                    enum:
                    - auto
                    - balanced
                    - none
                    - packed
                    default: auto
                    type: string
                default: {}
              validation:
                description: How GPUs are proven.
                type: object
                properties:
                  interval:
                    maxLength: 20
                    pattern: ^([0-9]+[hms])+$
                    x-kubernetes-validations:
                    - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                      message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                    description: How often an idle GPU is proven again.
                    type: string
                    default: 5m
                  taintKey:
                    maxLength: 317
                    pattern: ^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                    x-kubernetes-validations:
                    - rule: '!self.matches(''^node(-role|[.]cloudprovider)?[.]kubernetes[.]io/'')'
                      message: must not be one of Kubernetes' own taints, which are not gpusteward's to
                        lift
                    description: The key of the start-up taint that is lifted once a node is proven.
                    type: string
                    default: gpusteward.io/not-ready
                  taint:
                    description: Also set that taint whenever a node has no usable GPU.
                    type: boolean
                    default: false
                  betweenTenants:
                    description: Prove a GPU before a new pod starts on it, if its proof is older than
                      interval.
                    type: boolean
                    default: true
                  isolateTenants:
                    description: Have the driver clear what one process leaves on a GPU, where it must
                      be told.
                    type: boolean
                    default: true
                  checks:
                    description: Your own checks. They run in order, after the built-in ones have passed.
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys:
                    - name
                    maxItems: 16
                    type: array
                    items:
                      description: A program on the node that must succeed before a device is offered
                        to containers.
                      type: object
                      properties:
                        name:
                          description: Names it in verdicts.
                          maxLength: 63
                          pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                          type: string
                        command:
                          description: It runs as root, with no shell. $(GPU_DEVICE), $(GPU_UUID), $(GPU_ADDRESS)
                            and $(GPU_INDEX) are filled in.
                          minItems: 1
                          maxItems: 64
                          type: array
                          items:
                            maxLength: 4096
                            type: string
                        root:
                          description: 'Where it runs: the host''s root, or that of the driver.'
                          enum:
                          - driver
                          - host
                          default: host
                          type: string
                        vendors:
                          description: 'Whose GPUs it is for. Empty: anyone''s.'
                          type: array
                          items:
                            enum:
                            - amd
                            - intel
                            - nvidia
                            type: string
                        timeout:
                          maxLength: 20
                          pattern: ^([0-9]+[hms])+$
                          x-kubernetes-validations:
                          - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                            message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                          description: How long it may take.
                          type: string
                          default: 1m
                      required:
                      - name
                      - command
                default: {}
              healing:
                description: What is put right without a person.
                type: object
                properties:
                  deviceNodes:
                    description: Load missing modules, and make device nodes and their /dev/char links.
                    type: boolean
                    default: true
                  driverRestart:
                    description: Replace a driver's pod, or reload amdgpu.
                    type: boolean
                    default: true
                  reset:
                    description: Reset a GPU.
                    type: boolean
                    default: true
                  reboot:
                    description: Reboot the node.
                    type: boolean
                    default: false
                  attempts:
                    description: How often each of these is tried for one fault.
                    minimum: 1
                    maximum: 100
                    type: integer
                    default: 2
                  backoff:
                    maxLength: 20
                    pattern: ^([0-9]+[hms])+$
                    x-kubernetes-validations:
                    - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                      message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                    description: The pause after the first attempt. It doubles, up to 40 times this.
                    type: string
                    default: 15s
                  stallAfter:
                    maxLength: 20
                    pattern: ^([0-9]+[hms])+$
                    x-kubernetes-validations:
                    - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                      message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                    description: How long a driver, or a repair, may be stuck before the next thing is
                      tried.
                    type: string
                    default: 1m
                  stableAfter:
                    maxLength: 20
                    pattern: ^([0-9]+[hms])+$
                    x-kubernetes-validations:
                    - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                      message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                    description: How long a GPU must work to have a clean record.
                    type: string
                    default: 10m
                  maxFlaps:
                    description: 'How often a GPU may fail and recover before it is kept out. 0: without
                      limit.'
                    minimum: 0
                    maximum: 1000
                    type: integer
                    default: 3
                  canary:
                    description: If several nodes have the same trouble, try its remedy on one of them
                      first.
                    type: boolean
                    default: true
                  probation:
                    description: A GPU that a probe or a check has kept out returns once it passes steadily.
                    type: boolean
                    default: true
                  retryAfter:
                    maxLength: 20
                    pattern: ^([0-9]+[hms])+$
                    x-kubernetes-validations:
                    - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                      message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                    type: string
                    description: 'Start over with a GPU that has been kept out so long. Absent: never.'
                  forceAfter:
                    maxLength: 20
                    pattern: ^([0-9]+[hms])+$
                    x-kubernetes-validations:
                    - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                      message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                    type: string
                    description: 'Delete the pods of a GPU that has been dead so long, if they block its
                      repair, whatever protects them. Absent: never.'
                  deleteRejectedPods:
                    description: Delete GPU pods that the kubelet refused at admission, if a controller
                      owns them.
                    type: boolean
                    default: false
                default: {}
              disruption:
                description: How GPUs are emptied before they are changed.
                type: object
                properties:
                  maxUnavailable:
                    x-kubernetes-int-or-string: true
                    description: 'How many nodes may change at once: a number, or a share of the GPU nodes.'
                    minimum: 1
                    maxLength: 4
                    pattern: ^(100|[1-9][0-9]?)%$
                    default: 10%
                  canary:
                    description: Which edits are tried on one node before they spread.
                    enum:
                    - All
                    - Drivers
                    default: All
                    type: string
                  gpuPods:
                    description: What happens to pods that hold the GPUs.
                    enum:
                    - Evict
                    - Wait
                    default: Evict
                    type: string
                  jobs:
                    description: The same for pods that run to completion.
                    enum:
                    - Evict
                    - Wait
                    default: Wait
                    type: string
                  localData:
                    description: The same for pods with an emptyDir on disk.
                    enum:
                    - Evict
                    - Wait
                    default: Wait
                    type: string
                  vms:
                    description: The same for KubeVirt VMs, which eviction powers off.
                    enum:
                    - Evict
                    - Wait
                    default: Wait
                    type: string
                  doNotDisrupt:
                    description: The same for pods marked karpenter.sh/do-not-disrupt.
                    enum:
                    - Evict
                    - Wait
                    default: Wait
                    type: string
                  deadGPUs:
                    description: 'Whether pods leave a GPU that is known to be dead. Wait: only to have
                      it repaired.'
                    enum:
                    - Evict
                    - Wait
                    default: Evict
                    type: string
                  force:
                    description: Also evict pods that no controller would replace.
                    type: boolean
                    default: false
                  timeout:
                    maxLength: 20
                    pattern: ^([0-9]+[hms])+$
                    x-kubernetes-validations:
                    - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                      message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                    description: How long a blocked node keeps its place before it queues anew, unless
                      it waits for jobs or local data. Also how long a canary may take to serve again.
                    type: string
                    default: 30m
                default: {}
              resourceNames:
                description: Gives models their own resource names. The first match wins.
                maxItems: 64
                type: array
                items:
                  description: A resource name for one model of GPU.
                  type: object
                  properties:
                    model:
                      description: The model as GPUNode shows it, in any letter case. * and ? are wildcards.
                      minLength: 1
                      maxLength: 128
                      type: string
                    name:
                      description: A name under nvidia.com, amd.com, gpu.intel.com or gpusteward.io.
                      pattern: ^(nvidia\.com|amd\.com|gpu\.intel\.com|gpusteward\.io)/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                      type: string
                  required:
                  - model
                  - name
              operands:
                description: 'By name. Built in, and off until enabled: nvidia-driver, nvidia-vgpu-manager,
                  nvidia-container-toolkit, dcgm-exporter, amd-metrics-exporter, vgpu-device-manager,
                  nvidia-mps-control-daemon.'
                maxProperties: 32
                x-kubernetes-validations:
                - rule: self.all(name, name.matches('^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$') && !(name
                    in ['agent', 'controller']))
                  message: a name is up to 40 lower-case letters, digits and '-', and not agent or controller
                - rule: self.all(name, name in ['nvidia-driver', 'nvidia-vgpu-manager', 'nvidia-container-toolkit',
                    'dcgm-exporter', 'amd-metrics-exporter', 'vgpu-device-manager', 'nvidia-mps-control-daemon']
                    || has(self[name].template))
                  message: an operand needs a template unless it is one of nvidia-driver, nvidia-vgpu-manager,
                    nvidia-container-toolkit, dcgm-exporter, amd-metrics-exporter, vgpu-device-manager,
                    nvidia-mps-control-daemon
                - rule: self.all(name, !(name in ['nvidia-driver', 'nvidia-vgpu-manager', 'nvidia-container-toolkit',
                    'dcgm-exporter', 'amd-metrics-exporter', 'vgpu-device-manager', 'nvidia-mps-control-daemon'])
                    || !(has(self[name].template) || has(self[name].role) || has(self[name].vendors) ||
                    has(self[name].modes)))
                  message: a built-in operand takes no template, role, vendors or modes
                - rule: self.all(name, !(name in ['nvidia-driver', 'nvidia-vgpu-manager'] || has(self[name].role)
                    && self[name].role == 'Driver') || !has(self[name].updateStrategy) || self[name].updateStrategy.type
                    == 'OnDelete')
                  message: a driver's updateStrategy is always OnDelete, since stopping it disrupts the
                    node
                - rule: self.all(name, name in ['nvidia-driver', 'nvidia-vgpu-manager'] || has(self[name].role)
                    && self[name].role == 'Driver' || !has(self[name].osSuffix))
                  message: only a driver takes osSuffix
                - rule: self.all(name, name == 'nvidia-driver' || !(has(self[name].usePrecompiled) ||
                    has(self[name].kernelModuleType) || has(self[name].licensingConfig)))
                  message: only nvidia-driver takes usePrecompiled, kernelModuleType and licensingConfig
                - rule: self.all(name, name in ['nvidia-driver', 'nvidia-vgpu-manager'] || !(has(self[name].repoConfig)
                    || has(self[name].certConfig) || has(self[name].secretEnv)))
                  message: only nvidia-driver and nvidia-vgpu-manager take repoConfig, certConfig and
                    secretEnv
                - rule: self.all(name, name != 'nvidia-container-toolkit' || !has(self[name].config))
                  message: nvidia-container-toolkit reads no ConfigMap; use env
                - rule: self.all(name, name != 'nvidia-mps-control-daemon' || !has(self[name].config))
                  message: nvidia-mps-control-daemon reads no ConfigMap; a profile or nvidia.pluginConfig
                    sets the replicas
                - rule: self.all(name, !(name in ['nvidia-driver', 'nvidia-vgpu-manager', 'nvidia-container-toolkit',
                    'dcgm-exporter', 'amd-metrics-exporter', 'vgpu-device-manager', 'nvidia-mps-control-daemon'])
                    || name == 'vgpu-device-manager' || !has(self[name].config) || !has(self[name].config.default)
                    || self[name].config.default == '' || has(self[name].config.name) && self[name].config.name
                    != '')
                  message: config.default is a key of the ConfigMap in config.name, which is not set
                type: object
                additionalProperties:
                  description: One operand. The last four fields are only for one that is not built in.
                  type: object
                  properties:
                    imagePullSecrets:
                      description: Names of Secrets, added to those that the pod has.
                      type: array
                      items:
                        minLength: 1
                        maxLength: 253
                        type: string
                    tolerations:
                      description: Added to those that the pod needs. An operand's replace the policy-wide
                        ones.
                      type: array
                      items:
                        description: As in a pod.
                        type: object
                        properties:
                          key:
                            type: string
                          operator:
                            enum:
                            - Equal
                            - Exists
                            type: string
                          value:
                            type: string
                          effect:
                            enum:
                            - ''
                            - NoExecute
                            - NoSchedule
                            - PreferNoSchedule
                            type: string
                          tolerationSeconds:
                            type: integer
                        default: {}
                    labels:
                      description: Added to the pods.
                      x-kubernetes-validations:
                      - rule: '!(''app.kubernetes.io/name'' in self) && !(''app.kubernetes.io/component''
                          in self)'
                        message: app.kubernetes.io/name and app.kubernetes.io/component are gpusteward's
                          to set
                      type: object
                      additionalProperties:
                        type: string
                    annotations:
                      description: Added to the pods.
                      type: object
                      additionalProperties:
                        type: string
                    priorityClassName:
                      maxLength: 512
                      description: 'Default: system-node-critical.'
                      type: string
                    updateStrategy:
                      description: How pods are replaced. A driver's never are.
                      type: object
                      properties:
                        type:
                          enum:
                          - OnDelete
                          - RollingUpdate
                          default: RollingUpdate
                          type: string
                        rollingUpdate:
                          description: How fast pods are replaced.
                          type: object
                          properties:
                            maxUnavailable:
                              x-kubernetes-int-or-string: true
                              description: 'Nodes at a time: a number or a percentage.'
                          required:
                          - maxUnavailable
                      x-kubernetes-validations:
                      - rule: '!has(self.rollingUpdate) || self.type == ''RollingUpdate'''
                        message: rollingUpdate needs the type RollingUpdate
                    repository:
                      maxLength: 512
                      description: The registry and path. It needs a version.
                      type: string
                    image:
                      maxLength: 512
                      description: The image's name or, on its own, a whole reference.
                      type: string
                    version:
                      maxLength: 512
                      description: 'A tag or a sha256: digest. See also osSuffix.'
                      type: string
                    imagePullPolicy:
                      enum:
                      - Always
                      - IfNotPresent
                      - Never
                      type: string
                    resources:
                      description: For every container but the gate.
                      type: object
                      properties:
                        requests:
                          x-kubernetes-preserve-unknown-fields: true
                          type: object
                        limits:
                          x-kubernetes-preserve-unknown-fields: true
                          type: object
                    args:
                      description: Replace the main container's. The agent's replace flag by flag.
                      type: array
                      items:
                        type: string
                    env:
                      description: Set on the main container, by name.
                      type: array
                      items:
                        description: As in a container.
                        type: object
                        properties:
                          name:
                            minLength: 1
                            maxLength: 253
                            type: string
                          value:
                            type: string
                          valueFrom:
                            x-kubernetes-preserve-unknown-fields: true
                            type: object
                        required:
                        - name
                    config:
                      description: The operand's own configuration.
                      type: object
                      properties:
                        name:
                          maxLength: 512
                          description: A ConfigMap in gpusteward's namespace.
                          type: string
                        default:
                          maxLength: 512
                          description: The entry to use where a node asks for none.
                          type: string
                    enabled:
                      description: Whether it runs.
                      type: boolean
                      default: false
                    osSuffix:
                      type: boolean
                      description: 'Add each node''s OS to a driver''s tag, after its kernel if precompiled.
                        Default: with usePrecompiled or NVIDIA''s own image, unless the tag names an OS.'
                    usePrecompiled:
                      type: boolean
                      description: The image has the modules for one kernel, and compiles nothing.
                    kernelModuleType:
                      enum:
                      - auto
                      - open
                      - proprietary
                      description: Which of NVIDIA's modules to load.
                      type: string
                    licensingConfig:
                      description: 'The licence of a vGPU guest''s driver: gridd.conf, and client_configuration_token.tok.'
                      type: object
                      properties:
                        secretName:
                          maxLength: 512
                          description: A Secret in gpusteward's namespace.
                          type: string
                        configMapName:
                          maxLength: 512
                          description: A ConfigMap there, if no Secret is named.
                          type: string
                        nlsEnabled:
                          description: Mount the token too.
                          type: boolean
                          default: true
                    repoConfig:
                      description: Package repositories for compiling the driver.
                      type: object
                      properties:
                        configMapName:
                          maxLength: 512
                          description: A ConfigMap with a key for each file.
                          type: string
                    certConfig:
                      description: Certificates for reaching the package repositories.
                      type: object
                      properties:
                        name:
                          maxLength: 512
                          description: A ConfigMap with a key for each file.
                          type: string
                    secretEnv:
                      maxLength: 512
                      type: string
                      description: A Secret whose keys become the driver container's variables.
                    template:
                      x-kubernetes-preserve-unknown-fields: true
                      type: object
                      description: A pod template. Its first container is the main one.
                    role:
                      enum:
                      - Driver
                      - DriverClient
                      - Independent
                      description: A Driver is stopped only once the node's GPUs are free. A DriverClient,
                        the default, waits for the driver and is paused while a change needs a GPU free.
                      type: string
                    vendors:
                      description: 'Whose GPUs it is for. Empty: anyone''s.'
                      type: array
                      items:
                        enum:
                        - amd
                        - intel
                        - nvidia
                        type: string
                    modes:
                      description: 'The modes that it belongs to. Empty: all.'
                      type: array
                      items:
                        enum:
                        - container
                        - vm-passthrough
                        - vm-vgpu
                        type: string
                  default: {}
              operandDefaults:
                description: Settings for every operand and the agent. Their own come first.
                type: object
                properties:
                  imagePullSecrets:
                    description: Names of Secrets, added to those that the pod has.
                    type: array
                    items:
                      minLength: 1
                      maxLength: 253
                      type: string
                  tolerations:
                    description: Added to those that the pod needs. An operand's replace the policy-wide
                      ones.
                    type: array
                    items:
                      description: As in a pod.
                      type: object
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                        value:
                          type: string
                        effect:
                          enum:
                          - ''
                          - NoExecute
                          - NoSchedule
                          - PreferNoSchedule
                          type: string
                        tolerationSeconds:
                          type: integer
                      default: {}
                  labels:
                    description: Added to the pods.
                    x-kubernetes-validations:
                    - rule: '!(''app.kubernetes.io/name'' in self) && !(''app.kubernetes.io/component''
                        in self)'
                      message: app.kubernetes.io/name and app.kubernetes.io/component are gpusteward's
                        to set
                    type: object
                    additionalProperties:
                      type: string
                  annotations:
                    description: Added to the pods.
                    type: object
                    additionalProperties:
                      type: string
                  priorityClassName:
                    maxLength: 512
                    description: 'Default: system-node-critical.'
                    type: string
                  updateStrategy:
                    description: How pods are replaced. A driver's never are.
                    type: object
                    properties:
                      type:
                        enum:
                        - OnDelete
                        - RollingUpdate
                        default: RollingUpdate
                        type: string
                      rollingUpdate:
                        description: How fast pods are replaced.
                        type: object
                        properties:
                          maxUnavailable:
                            x-kubernetes-int-or-string: true
                            description: 'Nodes at a time: a number or a percentage.'
                        required:
                        - maxUnavailable
                    x-kubernetes-validations:
                    - rule: '!has(self.rollingUpdate) || self.type == ''RollingUpdate'''
                      message: rollingUpdate needs the type RollingUpdate
                  registry:
                    description: Takes the place of every image's host, unless an operand names its own
                      repository.
                    maxLength: 255
                    x-kubernetes-validations:
                    - rule: self.matches('^([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?(/[a-z0-9][a-z0-9._-]*)*/?)?$')
                      message: must be a host and an optional path, such as mirror.example.com:5000/gpu
                    type: string
                default: {}
              agent:
                description: Changes to the agent's DaemonSet, on top of the chart's values.
                type: object
                properties:
                  imagePullSecrets:
                    description: Names of Secrets, added to those that the pod has.
                    type: array
                    items:
                      minLength: 1
                      maxLength: 253
                      type: string
                  tolerations:
                    description: Added to those that the pod needs. An operand's replace the policy-wide
                      ones.
                    type: array
                    items:
                      description: As in a pod.
                      type: object
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                        value:
                          type: string
                        effect:
                          enum:
                          - ''
                          - NoExecute
                          - NoSchedule
                          - PreferNoSchedule
                          type: string
                        tolerationSeconds:
                          type: integer
                      default: {}
                  labels:
                    description: Added to the pods.
                    x-kubernetes-validations:
                    - rule: '!(''app.kubernetes.io/name'' in self) && !(''app.kubernetes.io/component''
                        in self)'
                      message: app.kubernetes.io/name and app.kubernetes.io/component are gpusteward's
                        to set
                    type: object
                    additionalProperties:
                      type: string
                  annotations:
                    description: Added to the pods.
                    type: object
                    additionalProperties:
                      type: string
                  priorityClassName:
                    maxLength: 512
                    description: 'Default: system-node-critical.'
                    type: string
                  updateStrategy:
                    description: How pods are replaced. A driver's never are.
                    type: object
                    properties:
                      type:
                        enum:
                        - OnDelete
                        - RollingUpdate
                        default: RollingUpdate
                        type: string
                      rollingUpdate:
                        description: How fast pods are replaced.
                        type: object
                        properties:
                          maxUnavailable:
                            x-kubernetes-int-or-string: true
                            description: 'Nodes at a time: a number or a percentage.'
                        required:
                        - maxUnavailable
                    x-kubernetes-validations:
                    - rule: '!has(self.rollingUpdate) || self.type == ''RollingUpdate'''
                      message: rollingUpdate needs the type RollingUpdate
                  repository:
                    maxLength: 512
                    description: The registry and path. It needs a version.
                    type: string
                  image:
                    maxLength: 512
                    description: The image's name or, on its own, a whole reference.
                    type: string
                  version:
                    maxLength: 512
                    description: 'A tag or a sha256: digest. See also osSuffix.'
                    type: string
                  imagePullPolicy:
                    enum:
                    - Always
                    - IfNotPresent
                    - Never
                    type: string
                  resources:
                    description: For every container but the gate.
                    type: object
                    properties:
                      requests:
                        x-kubernetes-preserve-unknown-fields: true
                        type: object
                      limits:
                        x-kubernetes-preserve-unknown-fields: true
                        type: object
                  args:
                    description: Replace the main container's. The agent's replace flag by flag.
                    type: array
                    items:
                      type: string
                  env:
                    description: Set on the main container, by name.
                    type: array
                    items:
                      description: As in a container.
                      type: object
                      properties:
                        name:
                          minLength: 1
                          maxLength: 253
                          type: string
                        value:
                          type: string
                        valueFrom:
                          x-kubernetes-preserve-unknown-fields: true
                          type: object
                      required:
                      - name
                  config:
                    description: The operand's own configuration.
                    type: object
                    properties:
                      name:
                        maxLength: 512
                        description: A ConfigMap in gpusteward's namespace.
                        type: string
                      default:
                        maxLength: 512
                        description: The entry to use where a node asks for none.
                        type: string
                x-kubernetes-validations:
                - rule: '!has(self.config)'
                  message: the agent reads no ConfigMap; the policy configures it
                default: {}
            default: {}
          status:
            description: How far the cluster has come.
            type: object
            properties:
              observedGeneration:
                description: The generation that this status answers.
                type: integer
              nodes:
                description: Nodes that have GPUs, or have not been looked at yet.
                type: integer
              readyNodes:
                description: Of those, the ones with GPUReady true.
                type: integer
              trials:
                description: What is being tried on a canary.
                type: array
                items:
                  description: A revision or a remedy that is being tried on one node.
                  type: object
                  properties:
                    node:
                      description: The canary.
                      type: string
                    what:
                      maxLength: 1024
                      description: What it tries.
                      type: string
                    waiting:
                      description: How many nodes wait for the result.
                      type: integer
                  required:
                  - node
                  - what
              halts:
                description: What has harmed its canary.
                type: array
                items:
                  description: A revision or a remedy that spreads no further.
                  type: object
                  properties:
                    id:
                      description: What `gpusteward rollout resume` names it by.
                      type: string
                    kind:
                      description: What has been halted.
                      enum:
                      - Remedy
                      - Revision
                      - Selector
                      type: string
                    what:
                      maxLength: 1024
                      description: The same, for people.
                      type: string
                    cause:
                      maxLength: 1024
                      description: What went wrong.
                      type: string
                    since:
                      format: date-time
                      description: When it was halted.
                      type: string
                    node:
                      description: The node that it was tried on.
                      type: string
                    waiting:
                      description: How many nodes it keeps from their request, or their repair.
                      type: integer
                    asAsked:
                      description: 'Nothing failed: the request itself leaves no device.'
                      type: boolean
                    key:
                      description: The revision and its hardware; for a remedy, the trouble's reason.
                      type: string
                    changes:
                      description: A digest of each setting that was new.
                      type: object
                      additionalProperties:
                        type: string
                    returnedTo:
                      description: What the node returns to if its present revision proves harmful.
                      type: object
                      properties:
                        revision:
                          description: Copies of the fields of the same names in a GPUNode's spec.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        gpus:
                          description: The PCI addresses of the GPUs that it offered.
                          type: array
                          items:
                            type: string
                        offered:
                          description: It offered any device.
                          type: boolean
                  required:
                  - id
                  - kind
                  - what
                  - cause
                  - since
              provenRevisions:
                description: The keys of the latest revisions that need no canary.
                type: array
                items:
                  type: string
              conditions:
                description: The standard conditions.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
                maxItems: 16
                type: array
                items:
                  description: One aspect of the object's state.
                  type: object
                  properties:
                    type:
                      description: What the condition is about.
                      maxLength: 64
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'False'
                      - 'True'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word.
                      maxLength: 64
                      type: string
                    message:
                      maxLength: 1024
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      format: date-time
                      description: When the status last changed.
                      type: string
                    observedGeneration:
                      description: The generation that it answers.
                      type: integer
                  required:
                  - type
                  - status
            default:
              observedGeneration: 0
        x-kubernetes-validations:
        - rule: self.metadata.name == 'default'
          message: the GPUPolicy must be named default
