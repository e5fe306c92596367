# Generated from src/gpusteward/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.gpusteward.io
spec:
  group: gpusteward.io
  scope: Cluster
  names:
    kind: GPUNode
    plural: gpunodes
    singular: gpunode
    categories:
    - gpusteward
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: State
      type: string
      jsonPath: .status.state
    - name: Mode
      type: string
      jsonPath: .status.mode
    - name: Usable
      type: string
      jsonPath: .status.summary
    - name: Model
      type: string
      jsonPath: .status.gpus[0].model
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="GPUDegraded")].status
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Settled")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The GPUs of the Node of the same name.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The request for this node. The controller resolves it from the policy, and undoes
              edits.
            type: object
            properties:
              injection:
                description: How containers are given NVIDIA GPUs.
                enum:
                - auto
                - cdi
                - envvar
                - native
                default: auto
                type: string
              runtime:
                description: The container runtime, as the Node reports it.
                type: string
              probeInterval:
                maxLength: 20
                pattern: ^([0-9]+[hms])+$
                x-kubernetes-validations:
                - rule: self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')
                  message: must be a duration of at least 1s, such as 30s, 5m or 1h30m
                description: How often an idle GPU is proven again.
                type: string
                default: 5m
              startupTaint:
                maxLength: 317
                pattern: ^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                x-kubernetes-validations:
                - rule: '!self.matches(''^node(-role|[.]cloudprovider)?[.]kubernetes[.]io/'')'
                  message: must not be one of Kubernetes' own taints, which are not gpusteward's to lift
                description: The taint to lift.
                type: string
                default: gpusteward.io/not-ready
              keepTainted:
                description: Set it whenever no GPU is usable.
                type: boolean
                default: false
              betweenTenants:
                description: Prove a GPU again before a new pod starts.
                type: boolean
                default: true
              isolateTenants:
                description: Have the driver clear what a process leaves.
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
                  description: A program on the node that must succeed before a device is offered to containers.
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
              heldRemedies:
                description: Troubles whose remedy is tried on another node first.
                type: array
                items:
                  description: No remedy that disrupts is begun for this trouble. Device nodes are still
                    mended.
                  type: object
                  properties:
                    reason:
                      description: The trouble's reason.
                      type: string
                    awaits:
                      maxLength: 1024
                      description: What the remedy waits for.
                      type: string
                    until:
                      format: date-time
                      description: When the hold ends, unless the controller renews it.
                      type: string
                  required:
                  - reason
                  - awaits
                  - until
              orders:
                description: What an administrator asks for in the Node's annotations.
                type: object
                properties:
                  drain:
                    description: 'The GPUs to keep out: UUIDs or PCI addresses.'
                    type: array
                    items:
                      type: string
                  release:
                    description: The GPUs to give a fresh start, as ID@TOKEN. Each entry acts once.
                    type: array
                    items:
                      type: string
                  revalidate:
                    description: Each new value voids every verdict.
                    type: string
                default: {}
              rdma:
                description: GPUDirect RDMA. With it, a GPU is offered only if a network card can reach
                  its memory.
                type: object
                properties:
                  enabled:
                    description: The driver waits for the network's, and RDMA is checked.
                    type: boolean
                    default: false
                  useHostMofed:
                    description: The network driver is installed on the host, and not brought by a container.
                    type: boolean
                    default: false
                  method:
                    description: 'What must work: the nvidia-peermem module, DMA-BUF, or with auto either.'
                    enum:
                    - auto
                    - dmabuf
                    - peermem
                    default: auto
                    type: string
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
              extras:
                description: What goes with Intel GPUs, besides their device nodes.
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
                default: {}
              purpose:
                description: What a node's GPUs are for. Empty, it leaves them as they were found.
                type: object
                properties:
                  mode:
                    enum:
                    - container
                    - vm-passthrough
                    - vm-vgpu
                    description: For each GPU whose rule names none.
                    type: string
                  vendorModes:
                    description: In place of mode, for one vendor's GPUs.
                    type: object
                    additionalProperties:
                      enum:
                      - container
                      - vm-passthrough
                      - vm-vgpu
                      type: string
                  profile:
                    description: The GPUProfile that the rules are from.
                    type: string
                  rules:
                    description: The profile's rules.
                    type: array
                    items:
                      description: What the GPUs that it selects are for.
                      type: object
                      properties:
                        select:
                          description: A GPU must meet every field that is given. With none, every GPU
                            does.
                          type: object
                          properties:
                            vendor:
                              enum:
                              - amd
                              - intel
                              - nvidia
                              description: The maker.
                              type: string
                            index:
                              description: Places among one vendor's physical GPUs, in PCI address order.
                              minItems: 1
                              maxItems: 256
                              type: array
                              items:
                                minimum: 0
                                type: integer
                            address:
                              description: PCI addresses.
                              minItems: 1
                              maxItems: 256
                              type: array
                              items:
                                maxLength: 16
                                pattern: ^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$
                                type: string
                            uuid:
                              description: The vendor's unique ids.
                              minItems: 1
                              maxItems: 256
                              type: array
                              items:
                                minLength: 1
                                maxLength: 128
                                type: string
                            model:
                              minLength: 1
                              maxLength: 128
                              description: The model as GPUNode shows it, in any letter case. * and ?
                                are wildcards.
                              type: string
                            deviceID:
                              description: PCI device ids, such as 1eb8.
                              minItems: 1
                              maxItems: 256
                              type: array
                              items:
                                maxLength: 6
                                pattern: ^(0[xX])?[0-9a-fA-F]{4}$
                                type: string
                          default: {}
                        mode:
                          enum:
                          - container
                          - vm-passthrough
                          - vm-vgpu
                          description: Without one, the GPUs follow their node's mode.
                          type: string
                        exclude:
                          description: Never write to these GPUs, and never offer them.
                          type: boolean
                          default: false
                        vgpu:
                          description: 'In mode vm-vgpu, how many of each type every GPU gets, such as
                            {A10-12Q: 2}.'
                          maxProperties: 16
                          type: object
                          additionalProperties:
                            minimum: 1
                            maximum: 64
                            type: integer
                        mig:
                          description: NVIDIA's MIG mode, and exactly these instances.
                          type: object
                          properties:
                            enabled:
                              description: With false, the GPU is whole.
                              type: boolean
                              default: true
                            devices:
                              description: 'How many of each profile every GPU gets, such as {3g.40gb:
                                2}.'
                              maxProperties: 8
                              type: object
                              additionalProperties:
                                minimum: 1
                                maximum: 8
                                type: integer
                            onDemand:
                              description: Offer every possible instance through DRA, and make each when
                                it is claimed.
                              type: boolean
                              default: false
                        partition:
                          description: AMD's partition modes. One that is not given stays as it is.
                          type: object
                          properties:
                            compute:
                              enum:
                              - CPX
                              - DPX
                              - QPX
                              - SPX
                              - TPX
                              description: How the compute units are divided.
                              type: string
                            memory:
                              enum:
                              - NPS1
                              - NPS2
                              - NPS3
                              - NPS4
                              - NPS6
                              - NPS8
                              description: How the memory is divided. A change reloads the driver.
                              type: string
                        sriov:
                          description: Intel's virtual functions.
                          type: object
                          properties:
                            vfs:
                              minimum: 0
                              maximum: 255
                              type: integer
                              description: 'How many the GPU gets. Absent: those that exist are kept.'
                            report:
                              enum:
                              - all
                              - pf
                              - vfs
                              description: What containers are offered, in place of intel.sriovReport.
                              type: string
                            vfMode:
                              enum:
                              - container
                              - vm-passthrough
                              description: The mode of the virtual functions. If they go to VMs, report
                                defaults to pf.
                              type: string
                        replicas:
                          minimum: 1
                          maximum: 256
                          type: integer
                          description: How many pods can share each GPU, partition or virtual function.
                        sharing:
                          enum:
                          - mps
                          - time-slicing
                          description: 'How they share it. Absent: time-slicing.'
                          type: string
                        resourceName:
                          description: What containers ask for, under nvidia.com, amd.com, gpu.intel.com
                            or gpusteward.io.
                          maxLength: 128
                          pattern: ^(nvidia\.com|amd\.com|gpu\.intel\.com|gpusteward\.io)/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                          type: string
                        failRequestsGreaterThanOne:
                          type: boolean
                          description: 'Refuse a container that asks for several replicas. Absent: only
                            for mps.'
                        distinctReplicas:
                          description: Refuse a container that would get two replicas of one device.
                          type: boolean
                          default: false
                        allowReset:
                          description: A repair may reset these GPUs even if they have the console, or
                            VFs.
                          type: boolean
                          default: false
                        allocation:
                          enum:
                          - devicePlugin
                          - dra
                          description: 'How pods get these GPUs. Absent: dra with mig.onDemand, devicePlugin
                            if they are shared or renamed, and otherwise as the policy says.'
                          type: string
                      default: {}
                  vgpu:
                    description: The vGPUs of each GPU whose profile names none.
                    type: object
                    properties:
                      config:
                        description: 'The config''s name. Without rules: default, or a vGPU type.'
                        type: string
                      rules:
                        type: array
                        items:
                          description: What the GPUs that it selects are for.
                          type: object
                          properties:
                            select:
                              description: A GPU must meet every field that is given. With none, every
                                GPU does.
                              type: object
                              properties:
                                vendor:
                                  enum:
                                  - amd
                                  - intel
                                  - nvidia
                                  description: The maker.
                                  type: string
                                index:
                                  description: Places among one vendor's physical GPUs, in PCI address
                                    order.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    minimum: 0
                                    type: integer
                                address:
                                  description: PCI addresses.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    maxLength: 16
                                    pattern: ^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$
                                    type: string
                                uuid:
                                  description: The vendor's unique ids.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    minLength: 1
                                    maxLength: 128
                                    type: string
                                model:
                                  minLength: 1
                                  maxLength: 128
                                  description: The model as GPUNode shows it, in any letter case. * and
                                    ? are wildcards.
                                  type: string
                                deviceID:
                                  description: PCI device ids, such as 1eb8.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    maxLength: 6
                                    pattern: ^(0[xX])?[0-9a-fA-F]{4}$
                                    type: string
                              default: {}
                            mode:
                              enum:
                              - container
                              - vm-passthrough
                              - vm-vgpu
                              description: Without one, the GPUs follow their node's mode.
                              type: string
                            exclude:
                              description: Never write to these GPUs, and never offer them.
                              type: boolean
                              default: false
                            vgpu:
                              description: 'In mode vm-vgpu, how many of each type every GPU gets, such
                                as {A10-12Q: 2}.'
                              maxProperties: 16
                              type: object
                              additionalProperties:
                                minimum: 1
                                maximum: 64
                                type: integer
                            mig:
                              description: NVIDIA's MIG mode, and exactly these instances.
                              type: object
                              properties:
                                enabled:
                                  description: With false, the GPU is whole.
                                  type: boolean
                                  default: true
                                devices:
                                  description: 'How many of each profile every GPU gets, such as {3g.40gb:
                                    2}.'
                                  maxProperties: 8
                                  type: object
                                  additionalProperties:
                                    minimum: 1
                                    maximum: 8
                                    type: integer
                                onDemand:
                                  description: Offer every possible instance through DRA, and make each
                                    when it is claimed.
                                  type: boolean
                                  default: false
                            partition:
                              description: AMD's partition modes. One that is not given stays as it is.
                              type: object
                              properties:
                                compute:
                                  enum:
                                  - CPX
                                  - DPX
                                  - QPX
                                  - SPX
                                  - TPX
                                  description: How the compute units are divided.
                                  type: string
                                memory:
                                  enum:
                                  - NPS1
                                  - NPS2
                                  - NPS3
                                  - NPS4
                                  - NPS6
                                  - NPS8
                                  description: How the memory is divided. A change reloads the driver.
                                  type: string
                            sriov:
                              description: Intel's virtual functions.
                              type: object
                              properties:
                                vfs:
                                  minimum: 0
                                  maximum: 255
                                  type: integer
                                  description: 'How many the GPU gets. Absent: those that exist are kept.'
                                report:
                                  enum:
                                  - all
                                  - pf
                                  - vfs
                                  description: What containers are offered, in place of intel.sriovReport.
                                  type: string
                                vfMode:
                                  enum:
                                  - container
                                  - vm-passthrough
                                  description: The mode of the virtual functions. If they go to VMs, report
                                    defaults to pf.
                                  type: string
                            replicas:
                              minimum: 1
                              maximum: 256
                              type: integer
                              description: How many pods can share each GPU, partition or virtual function.
                            sharing:
                              enum:
                              - mps
                              - time-slicing
                              description: 'How they share it. Absent: time-slicing.'
                              type: string
                            resourceName:
                              description: What containers ask for, under nvidia.com, amd.com, gpu.intel.com
                                or gpusteward.io.
                              maxLength: 128
                              pattern: ^(nvidia\.com|amd\.com|gpu\.intel\.com|gpusteward\.io)/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                              type: string
                            failRequestsGreaterThanOne:
                              type: boolean
                              description: 'Refuse a container that asks for several replicas. Absent:
                                only for mps.'
                            distinctReplicas:
                              description: Refuse a container that would get two replicas of one device.
                              type: boolean
                              default: false
                            allowReset:
                              description: A repair may reset these GPUs even if they have the console,
                                or VFs.
                              type: boolean
                              default: false
                            allocation:
                              enum:
                              - devicePlugin
                              - dra
                              description: 'How pods get these GPUs. Absent: dra with mig.onDemand, devicePlugin
                                if they are shared or renamed, and otherwise as the policy says.'
                              type: string
                          default: {}
                        description: The config's entries, if it is from a ConfigMap.
                      problem:
                        maxLength: 1024
                        description: Why the config cannot be used.
                        type: string
                      labelled:
                        description: The node's label names it, not the policy's default.
                        type: boolean
                        default: false
                    default: {}
                  profileIsDefault:
                    description: The policy names the profile, not a label.
                    type: boolean
                    default: false
                  mig:
                    description: The MIG layout of each NVIDIA GPU whose profile names none.
                    type: object
                    properties:
                      config:
                        description: 'The config''s name. Empty: none is asked for.'
                        type: string
                      labelled:
                        description: The node's label names it, not the policy's default.
                        type: boolean
                        default: false
                      problem:
                        maxLength: 1024
                        description: Why the config cannot be used.
                        type: string
                      rules:
                        type: array
                        items:
                          description: What the GPUs that it selects are for.
                          type: object
                          properties:
                            select:
                              description: A GPU must meet every field that is given. With none, every
                                GPU does.
                              type: object
                              properties:
                                vendor:
                                  enum:
                                  - amd
                                  - intel
                                  - nvidia
                                  description: The maker.
                                  type: string
                                index:
                                  description: Places among one vendor's physical GPUs, in PCI address
                                    order.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    minimum: 0
                                    type: integer
                                address:
                                  description: PCI addresses.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    maxLength: 16
                                    pattern: ^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$
                                    type: string
                                uuid:
                                  description: The vendor's unique ids.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    minLength: 1
                                    maxLength: 128
                                    type: string
                                model:
                                  minLength: 1
                                  maxLength: 128
                                  description: The model as GPUNode shows it, in any letter case. * and
                                    ? are wildcards.
                                  type: string
                                deviceID:
                                  description: PCI device ids, such as 1eb8.
                                  minItems: 1
                                  maxItems: 256
                                  type: array
                                  items:
                                    maxLength: 6
                                    pattern: ^(0[xX])?[0-9a-fA-F]{4}$
                                    type: string
                              default: {}
                            mode:
                              enum:
                              - container
                              - vm-passthrough
                              - vm-vgpu
                              description: Without one, the GPUs follow their node's mode.
                              type: string
                            exclude:
                              description: Never write to these GPUs, and never offer them.
                              type: boolean
                              default: false
                            vgpu:
                              description: 'In mode vm-vgpu, how many of each type every GPU gets, such
                                as {A10-12Q: 2}.'
                              maxProperties: 16
                              type: object
                              additionalProperties:
                                minimum: 1
                                maximum: 64
                                type: integer
                            mig:
                              description: NVIDIA's MIG mode, and exactly these instances.
                              type: object
                              properties:
                                enabled:
                                  description: With false, the GPU is whole.
                                  type: boolean
                                  default: true
                                devices:
                                  description: 'How many of each profile every GPU gets, such as {3g.40gb:
                                    2}.'
                                  maxProperties: 8
                                  type: object
                                  additionalProperties:
                                    minimum: 1
                                    maximum: 8
                                    type: integer
                                onDemand:
                                  description: Offer every possible instance through DRA, and make each
                                    when it is claimed.
                                  type: boolean
                                  default: false
                            partition:
                              description: AMD's partition modes. One that is not given stays as it is.
                              type: object
                              properties:
                                compute:
                                  enum:
                                  - CPX
                                  - DPX
                                  - QPX
                                  - SPX
                                  - TPX
                                  description: How the compute units are divided.
                                  type: string
                                memory:
                                  enum:
                                  - NPS1
                                  - NPS2
                                  - NPS3
                                  - NPS4
                                  - NPS6
                                  - NPS8
                                  description: How the memory is divided. A change reloads the driver.
                                  type: string
                            sriov:
                              description: Intel's virtual functions.
                              type: object
                              properties:
                                vfs:
                                  minimum: 0
                                  maximum: 255
                                  type: integer
                                  description: 'How many the GPU gets. Absent: those that exist are kept.'
                                report:
                                  enum:
                                  - all
                                  - pf
                                  - vfs
                                  description: What containers are offered, in place of intel.sriovReport.
                                  type: string
                                vfMode:
                                  enum:
                                  - container
                                  - vm-passthrough
                                  description: The mode of the virtual functions. If they go to VMs, report
                                    defaults to pf.
                                  type: string
                            replicas:
                              minimum: 1
                              maximum: 256
                              type: integer
                              description: How many pods can share each GPU, partition or virtual function.
                            sharing:
                              enum:
                              - mps
                              - time-slicing
                              description: 'How they share it. Absent: time-slicing.'
                              type: string
                            resourceName:
                              description: What containers ask for, under nvidia.com, amd.com, gpu.intel.com
                                or gpusteward.io.
                              maxLength: 128
                              pattern: ^(nvidia\.com|amd\.com|gpu\.intel\.com|gpusteward\.io)/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                              type: string
                            failRequestsGreaterThanOne:
                              type: boolean
                              description: 'Refuse a container that asks for several replicas. Absent:
                                only for mps.'
                            distinctReplicas:
                              description: Refuse a container that would get two replicas of one device.
                              type: boolean
                              default: false
                            allowReset:
                              description: A repair may reset these GPUs even if they have the console,
                                or VFs.
                              type: boolean
                              default: false
                            allocation:
                              enum:
                              - devicePlugin
                              - dra
                              description: 'How pods get these GPUs. Absent: dra with mig.onDemand, devicePlugin
                                if they are shared or renamed, and otherwise as the policy says.'
                              type: string
                          default: {}
                        description: The config's entries. Absent for a built-in name.
                    default: {}
                  partitions:
                    description: The partitions of each AMD GPU whose profile names none.
                    type: object
                    properties:
                      config:
                        description: 'The config''s name. Empty: none is asked for.'
                        type: string
                      labelled:
                        description: The node's label names it, not the policy's default.
                        type: boolean
                        default: false
                      problem:
                        maxLength: 1024
                        description: Why the config cannot be used.
                        type: string
                      groups:
                        description: Filled in order from the GPUs not skipped.
                        type: array
                        items:
                          description: Some GPUs of a device config manager's profile.
                          type: object
                          properties:
                            partition:
                              description: AMD's partition modes. One that is not given stays as it is.
                              type: object
                              properties:
                                compute:
                                  enum:
                                  - CPX
                                  - DPX
                                  - QPX
                                  - SPX
                                  - TPX
                                  description: How the compute units are divided.
                                  type: string
                                memory:
                                  enum:
                                  - NPS1
                                  - NPS2
                                  - NPS3
                                  - NPS4
                                  - NPS6
                                  - NPS8
                                  description: How the memory is divided. A change reloads the driver.
                                  type: string
                              default: {}
                            count:
                              type: integer
                              description: 'How many. Absent: all that no other group takes.'
                          required:
                          - partition
                      skipped:
                        description: The indexes of GPUs that stay as they are.
                        type: array
                        items:
                          type: integer
                      services:
                        description: The host's systemd units to stop while any partition changes.
                        type: array
                        items:
                          type: string
                      reason:
                        description: The problem, as the reason of AMD's event for it.
                        type: string
                    default: {}
                  sharing:
                    description: The sharing of each NVIDIA GPU whose profile names none.
                    type: object
                    properties:
                      config:
                        description: 'The config''s name. Empty: none is asked for.'
                        type: string
                      labelled:
                        description: The node's label names it, not the policy's default.
                        type: boolean
                        default: false
                      problem:
                        maxLength: 1024
                        description: Why the config cannot be used.
                        type: string
                      vendor:
                        description: Whose GPUs it is for.
                        type: string
                        default: nvidia
                      resources:
                        description: The first match wins.
                        type: array
                        items:
                          description: How the devices of one resource are shared, on the GPUs that the
                            rule selects.
                          type: object
                          properties:
                            resource:
                              description: The name that the devices would have unshared.
                              type: string
                            rule:
                              description: What the GPUs that it selects are for.
                              type: object
                              properties:
                                select:
                                  description: A GPU must meet every field that is given. With none, every
                                    GPU does.
                                  type: object
                                  properties:
                                    vendor:
                                      enum:
                                      - amd
                                      - intel
                                      - nvidia
                                      description: The maker.
                                      type: string
                                    index:
                                      description: Places among one vendor's physical GPUs, in PCI address
                                        order.
                                      minItems: 1
                                      maxItems: 256
                                      type: array
                                      items:
                                        minimum: 0
                                        type: integer
                                    address:
                                      description: PCI addresses.
                                      minItems: 1
                                      maxItems: 256
                                      type: array
                                      items:
                                        maxLength: 16
                                        pattern: ^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$
                                        type: string
                                    uuid:
                                      description: The vendor's unique ids.
                                      minItems: 1
                                      maxItems: 256
                                      type: array
                                      items:
                                        minLength: 1
                                        maxLength: 128
                                        type: string
                                    model:
                                      minLength: 1
                                      maxLength: 128
                                      description: The model as GPUNode shows it, in any letter case.
                                        * and ? are wildcards.
                                      type: string
                                    deviceID:
                                      description: PCI device ids, such as 1eb8.
                                      minItems: 1
                                      maxItems: 256
                                      type: array
                                      items:
                                        maxLength: 6
                                        pattern: ^(0[xX])?[0-9a-fA-F]{4}$
                                        type: string
                                  default: {}
                                mode:
                                  enum:
                                  - container
                                  - vm-passthrough
                                  - vm-vgpu
                                  description: Without one, the GPUs follow their node's mode.
                                  type: string
                                exclude:
                                  description: Never write to these GPUs, and never offer them.
                                  type: boolean
                                  default: false
                                vgpu:
                                  description: 'In mode vm-vgpu, how many of each type every GPU gets,
                                    such as {A10-12Q: 2}.'
                                  maxProperties: 16
                                  type: object
                                  additionalProperties:
                                    minimum: 1
                                    maximum: 64
                                    type: integer
                                mig:
                                  description: NVIDIA's MIG mode, and exactly these instances.
                                  type: object
                                  properties:
                                    enabled:
                                      description: With false, the GPU is whole.
                                      type: boolean
                                      default: true
                                    devices:
                                      description: 'How many of each profile every GPU gets, such as {3g.40gb:
                                        2}.'
                                      maxProperties: 8
                                      type: object
                                      additionalProperties:
                                        minimum: 1
                                        maximum: 8
                                        type: integer
                                    onDemand:
                                      description: Offer every possible instance through DRA, and make
                                        each when it is claimed.
                                      type: boolean
                                      default: false
                                partition:
                                  description: AMD's partition modes. One that is not given stays as it
                                    is.
                                  type: object
                                  properties:
                                    compute:
                                      enum:
                                      - CPX
                                      - DPX
                                      - QPX
                                      - SPX
                                      - TPX
                                      description: How the compute units are divided.
                                      type: string
                                    memory:
                                      enum:
                                      - NPS1
                                      - NPS2
                                      - NPS3
                                      - NPS4
                                      - NPS6
                                      - NPS8
                                      description: How the memory is divided. A change reloads the driver.
                                      type: string
                                sriov:
                                  description: Intel's virtual functions.
                                  type: object
                                  properties:
                                    vfs:
                                      minimum: 0
                                      maximum: 255
                                      type: integer
                                      description: 'How many the GPU gets. Absent: those that exist are
                                        kept.'
                                    report:
                                      enum:
                                      - all
                                      - pf
                                      - vfs
                                      description: What containers are offered, in place of intel.sriovReport.
                                      type: string
                                    vfMode:
                                      enum:
                                      - container
                                      - vm-passthrough
                                      description: The mode of the virtual functions. If they go to VMs,
                                        report defaults to pf.
                                      type: string
                                replicas:
                                  minimum: 1
                                  maximum: 256
                                  type: integer
                                  description: How many pods can share each GPU, partition or virtual
                                    function.
                                sharing:
                                  enum:
                                  - mps
                                  - time-slicing
                                  description: 'How they share it. Absent: time-slicing.'
                                  type: string
                                resourceName:
                                  description: What containers ask for, under nvidia.com, amd.com, gpu.intel.com
                                    or gpusteward.io.
                                  maxLength: 128
                                  pattern: ^(nvidia\.com|amd\.com|gpu\.intel\.com|gpusteward\.io)/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$
                                  type: string
                                failRequestsGreaterThanOne:
                                  type: boolean
                                  description: 'Refuse a container that asks for several replicas. Absent:
                                    only for mps.'
                                distinctReplicas:
                                  description: Refuse a container that would get two replicas of one device.
                                  type: boolean
                                  default: false
                                allowReset:
                                  description: A repair may reset these GPUs even if they have the console,
                                    or VFs.
                                  type: boolean
                                  default: false
                                allocation:
                                  enum:
                                  - devicePlugin
                                  - dra
                                  description: 'How pods get these GPUs. Absent: dra with mig.onDemand,
                                    devicePlugin if they are shared or renamed, and otherwise as the policy
                                    says.'
                                  type: string
                              default: {}
                          required:
                          - resource
                          - rule
                    default: {}
                  naming:
                    description: How each vendor's partitions are named, unless it is auto.
                    type: object
                    additionalProperties:
                      enum:
                      - auto
                      - mixed
                      - none
                      - single
                      type: string
                  allocation:
                    description: Which of a vendor's replicas a pod gets, unless it is auto.
                    type: object
                    additionalProperties:
                      enum:
                      - auto
                      - balanced
                      - none
                      - packed
                      type: string
                  sriovReport:
                    description: For each GPU whose rule names none.
                    enum:
                    - all
                    - pf
                    - vfs
                    default: vfs
                    type: string
                  defaultAllocation:
                    description: For each GPU whose rule names none.
                    enum:
                    - devicePlugin
                    - dra
                    default: devicePlugin
                    type: string
                  mpsOptOut:
                    description: The node's label that turns the MPS operand off.
                    type: string
                default: {}
              refusal:
                maxLength: 1024
                description: Why the node's labels cannot be followed.
                type: string
              notes:
                description: Labels that others have overridden.
                type: array
                items:
                  maxLength: 1024
                  type: string
              paused:
                description: Keep serving and checking, and change nothing.
                type: boolean
                default: false
              observeOnly:
                description: Check and report, and do nothing else.
                type: boolean
                default: false
              rollout:
                description: The node's part in rollouts.
                type: object
                properties:
                  labels:
                    description: A digest of the node's labels that ask for settings.
                    type: string
                  drivers:
                    description: The revision of each driver operand, by name.
                    type: object
                    additionalProperties:
                      type: string
                  trial:
                    description: The key of the revision that the node is the canary for.
                    type: string
                  lastGood:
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
                        default: false
                  awaits:
                    maxLength: 1024
                    description: A newer revision exists, and the node waits for this.
                    type: string
                  halted:
                    description: That revision has been halted.
                    type: boolean
                    default: false
                  rollback:
                    description: The node was the canary of a harmful revision, and has been given its
                      last good one.
                    type: object
                    properties:
                      id:
                        description: The halt's id.
                        type: string
                      gpus:
                        description: The GPUs that get no record for that revision.
                        type: array
                        items:
                          type: string
                    required:
                    - id
                default: {}
              operands:
                description: The operands that the node may run.
                type: array
                items:
                  description: An operand that a node may run, and when.
                  type: object
                  properties:
                    name:
                      description: As in the policy and in the deploy label.
                      type: string
                    role:
                      description: Whether it is the driver, needs the driver, or neither.
                      enum:
                      - Driver
                      - DriverClient
                      - Independent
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
                    createsVgpus:
                      description: It makes the vGPUs, so the agent does not.
                      type: boolean
                      default: false
                    runsDaemons:
                      description: It is only for nodes that share a GPU by MPS.
                      type: boolean
                      default: false
                    retired:
                      description: It is disabled, and is to leave the node.
                      type: boolean
                      default: false
                    fault:
                      maxLength: 1024
                      description: Why it has no DaemonSet, and so cannot start.
                      type: string
                    optOut:
                      description: The node's label that turns it off.
                      type: string
                    pinned:
                      description: An administrator's label runs it, and the agent has no say.
                      type: boolean
                      default: false
                  required:
                  - name
                  - role
              deployed:
                description: Of those, the ones that have a pod here, or may soon have.
                type: array
                items:
                  type: string
              builds:
                description: What runs of those that are drivers.
                type: array
                items:
                  description: The build of a driver operand that a node runs, or that it gets when the
                    operand starts.
                  type: object
                  properties:
                    operand:
                      description: The operand's name.
                      type: string
                    id:
                      description: Tells its DaemonSet from the operand's others.
                      type: string
                    version:
                      description: The driver's version, or its first parts, if the image's tag tells.
                      type: string
                    digest:
                      description: A module that was loaded under this digest need not go.
                      type: string
                    successor:
                      maxLength: 1024
                      description: The node is to replace it now, by the build that this describes.
                      type: string
                    awaits:
                      maxLength: 1024
                      description: A newer build exists, and the node waits for this.
                      type: string
                    stalled:
                      maxLength: 1024
                      description: Why its pod does not come up.
                      type: string
                    crashing:
                      description: That pod has its image, and its container fails.
                      type: boolean
                      default: false
                    recreations:
                      description: How often that pod has been recreated in vain.
                      type: integer
                      default: 0
                    recreatedAt:
                      format: date-time
                      description: When it last was.
                      type: string
                    os:
                      description: The node's operating system, as in the tags of images.
                      type: string
                    trial:
                      description: The build that the node is a canary for, until it is proven.
                      type: string
                    revision:
                      description: The revision of the operand's settings that it is of.
                      type: string
                    pullError:
                      maxLength: 1024
                      description: Why the image of the next build cannot be pulled.
                      type: string
                  required:
                  - operand
              grant:
                description: The controller's answer to an ask. Unless it is Queued, it fills a place
                  in the budget.
                type: object
                properties:
                  id:
                    description: The ask that it answers.
                    type: string
                  stage:
                    description: 'Granted: withdraw the GPUs. Cleared: change them; this is never taken
                      back.'
                    enum:
                    - Cleared
                    - Granted
                    - Queued
                    type: string
                  since:
                    format: date-time
                    description: When the node joins the queue, or was given its place.
                    type: string
                  waitingFor:
                    description: What stands in the way.
                    maxItems: 16
                    type: array
                    items:
                      maxLength: 1024
                      type: string
                  blockedBy:
                    enum:
                    - Pods
                    - Work
                    description: 'Pods that are not evicted. Work: jobs or local data, which have no timeout.'
                    type: string
                required:
                - id
                - stage
                - since
            x-kubernetes-map-type: atomic
            default: {}
          status:
            description: What the agent last saw. The Node's conditions also tell whether the agent is
              alive.
            type: object
            properties:
              bootID:
                description: The boot that this status is from.
                type: string
              observedGeneration:
                description: The generation that this status answers.
                type: integer
              state:
                enum:
                - failed
                - pending
                - success
                description: Whether the node has reached its request.
                type: string
              mode:
                enum:
                - container
                - vm-passthrough
                - vm-vgpu
                description: The mode that the node is in, or is going to.
                type: string
              summary:
                description: Usable GPUs out of those expected, such as 7/8.
                type: string
              injection:
                maxLength: 1024
                description: The NVIDIA injection in use, and why.
                type: string
              gpus:
                description: Every GPU, lost ones included.
                type: array
                items:
                  description: One GPU.
                  type: object
                  properties:
                    address:
                      description: The PCI address.
                      type: string
                    vendor:
                      description: nvidia, amd or intel.
                      type: string
                    index:
                      description: Its place among this vendor's GPUs, in address order.
                      type: integer
                    deviceID:
                      description: The PCI device id.
                      type: string
                    uuid:
                      description: The vendor's unique id.
                      type: string
                    formerUUID:
                      description: The id of a partition that it once went by. Rules and annotations may
                        name it.
                      type: string
                    model:
                      description: The product name.
                      type: string
                    memoryMiB:
                      description: Its own memory.
                      type: integer
                    unifiedMemoryMiB:
                      description: The host's memory, if it computes in that.
                      type: integer
                    numaNode:
                      type: integer
                      description: The nearest NUMA node.
                    driver:
                      description: The kernel driver that holds it.
                      type: string
                    driverVersion:
                      description: That driver's version.
                      type: string
                    pci:
                      description: Where a GPU sits on the PCI bus.
                      type: object
                      properties:
                        lost:
                          description: It is off the bus.
                          type: boolean
                        console:
                          description: The machine's console is on it.
                          type: boolean
                        parent:
                          description: For a virtual function, its physical one.
                          type: string
                        vfs:
                          description: How many virtual functions are enabled.
                          type: integer
                        maxVFs:
                          description: How many it can have.
                          type: integer
                        driverOverride:
                          description: The only driver that may take it.
                          type: string
                        iommuGroup:
                          type: integer
                          description: Absent without an IOMMU.
                        companions:
                          description: The card's other functions, such as audio, and their drivers.
                          type: object
                          additionalProperties:
                            type: string
                        neighbours:
                          description: Other devices in its IOMMU group, and their drivers.
                          type: object
                          additionalProperties:
                            type: string
                    mode:
                      enum:
                      - container
                      - vm-passthrough
                      - vm-vgpu
                      description: What it serves, or is being made to. Absent if it is left alone.
                      type: string
                    inService:
                      description: It is set up for that mode, and is offered if proven.
                      type: boolean
                    allocation:
                      description: 'How pods get it. Absent: devicePlugin.'
                      enum:
                      - devicePlugin
                      - dra
                      type: string
                    onDemand:
                      description: Its partitions are made as they are claimed.
                      type: boolean
                    claimed:
                      description: gpusteward changed its binding, and will undo that.
                      type: boolean
                    leftAlone:
                      maxLength: 1024
                      description: Why the GPU is not managed.
                      type: string
                    layout:
                      description: How it is partitioned, if it can be.
                      type: string
                    width:
                      description: The room that its slices are placed in.
                      type: integer
                    slices:
                      description: Its hardware partitions.
                      type: array
                      items:
                        description: One hardware partition. Those that have the same start share their
                          memory.
                        type: object
                        properties:
                          profile:
                            description: Its kind, such as 3g.40gb or dpx_nps1.
                            type: string
                          start:
                            description: Where it begins, in the units of the GPU's width.
                            type: integer
                          size:
                            description: How many of those units it takes.
                            type: integer
                          device:
                            description: Its device id. Absent if it cannot be used, or is to come.
                            type: string
                        required:
                        - profile
                    mig:
                      description: The MIG mode of a GPU that has one.
                      type: object
                      properties:
                        enabled:
                          description: The mode is on.
                          type: boolean
                        pending:
                          description: The other mode is set, and awaits a reset or a reboot.
                          type: boolean
                        profiles:
                          description: What it can be divided into. Absent if that is not known.
                          type: array
                          items:
                            description: A kind of GPU instance, and where the GPU can put one.
                            type: object
                            properties:
                              name:
                                description: Such as 3g.40gb.
                                type: string
                              most:
                                description: How many one GPU can have.
                                type: integer
                              size:
                                description: How many memory slices one takes.
                                type: integer
                              starts:
                                description: The memory slices at which one can begin.
                                type: array
                                items:
                                  type: integer
                              media:
                                description: The decoders, encoders, JPEG and optical flow engines that
                                  it takes.
                                type: array
                                items:
                                  type: integer
                              memoryMiB:
                                description: The memory of one.
                                type: integer
                              vgpuTypes:
                                description: The vGPU types that run on one.
                                type: array
                                items:
                                  type: string
                            required:
                            - name
                            - most
                            - size
                            - starts
                    partition:
                      description: The partition modes of a GPU that has them. Empty while its driver
                        cannot tell them.
                      type: object
                      properties:
                        compute:
                          description: The compute mode.
                          type: string
                        memory:
                          description: The memory mode.
                          type: string
                        modes:
                          description: The compute modes that go with each memory mode.
                          type: object
                          additionalProperties:
                            type: array
                            items:
                              enum:
                              - CPX
                              - DPX
                              - QPX
                              - SPX
                              - TPX
                              type: string
                        hive:
                          description: Its xGMI hive, whose GPUs share one memory mode.
                          type: string
                        cannotReload:
                          maxLength: 1024
                          description: Why the memory mode cannot be changed here.
                          type: string
                        reloading:
                          description: gpusteward has begun to reload its driver.
                          type: boolean
                        earlier:
                          description: The compute mode from before that reload.
                          type: string
                    recalled:
                      description: What a GPU's own driver last said of its layouts. The fields are those
                        of the GPU.
                      type: object
                      properties:
                        memoryMiB:
                          description: Its own memory.
                          type: integer
                        width:
                          description: The room that its slices are placed in.
                          type: integer
                        mig:
                          description: The MIG mode of a GPU that has one.
                          type: object
                          properties:
                            enabled:
                              description: The mode is on.
                              type: boolean
                            pending:
                              description: The other mode is set, and awaits a reset or a reboot.
                              type: boolean
                            profiles:
                              description: What it can be divided into. Absent if that is not known.
                              type: array
                              items:
                                description: A kind of GPU instance, and where the GPU can put one.
                                type: object
                                properties:
                                  name:
                                    description: Such as 3g.40gb.
                                    type: string
                                  most:
                                    description: How many one GPU can have.
                                    type: integer
                                  size:
                                    description: How many memory slices one takes.
                                    type: integer
                                  starts:
                                    description: The memory slices at which one can begin.
                                    type: array
                                    items:
                                      type: integer
                                  media:
                                    description: The decoders, encoders, JPEG and optical flow engines
                                      that it takes.
                                    type: array
                                    items:
                                      type: integer
                                  memoryMiB:
                                    description: The memory of one.
                                    type: integer
                                  vgpuTypes:
                                    description: The vGPU types that run on one.
                                    type: array
                                    items:
                                      type: string
                                required:
                                - name
                                - most
                                - size
                                - starts
                        partition:
                          description: The partition modes of a GPU that has them. Empty while its driver
                            cannot tell them.
                          type: object
                          properties:
                            compute:
                              description: The compute mode.
                              type: string
                            memory:
                              description: The memory mode.
                              type: string
                            modes:
                              description: The compute modes that go with each memory mode.
                              type: object
                              additionalProperties:
                                type: array
                                items:
                                  enum:
                                  - CPX
                                  - DPX
                                  - QPX
                                  - SPX
                                  - TPX
                                  type: string
                            hive:
                              description: Its xGMI hive, whose GPUs share one memory mode.
                              type: string
                            cannotReload:
                              maxLength: 1024
                              description: Why the memory mode cannot be changed here.
                              type: string
                            reloading:
                              description: gpusteward has begun to reload its driver.
                              type: boolean
                            earlier:
                              description: The compute mode from before that reload.
                              type: string
                        unifiedMemoryMiB:
                          description: The host's memory, if it computes in that.
                          type: integer
                    naming:
                      description: The strategy that its devices are named by.
                      enum:
                      - auto
                      - mixed
                      - none
                      - single
                      type: string
                    mixed:
                      description: By that, they are named after their sizes.
                      type: boolean
                    merged:
                      description: Its devices are offered as one, under its UUID.
                      type: boolean
                    daemon:
                      description: The MPS control daemon that a GPU is shared through.
                      type: object
                      properties:
                        replicas:
                          description: 'How many clients it is set up for. Absent: there is none.'
                          type: integer
                        problem:
                          maxLength: 1024
                          description: Why it does not answer, or why there can be none.
                          type: string
                        stopping:
                          description: It has been told to stop.
                          type: boolean
                    vgpus:
                      description: Its vGPUs, by type.
                      type: object
                      additionalProperties:
                        type: integer
                    vgpuTypes:
                      type: object
                      additionalProperties:
                        type: integer
                      description: How many of each type fit, once a vGPU driver has said.
                    resetWith:
                      description: The other GPUs that a reset of this one takes with it.
                      type: array
                      items:
                        type: string
                    verdict:
                      description: The outcome of the checks. Absent while they are under way.
                      type: object
                      properties:
                        result:
                          description: Only Pass is offered. CouldNotCheck does not blame the GPU.
                          enum:
                          - CouldNotCheck
                          - Fault
                          - Pass
                          type: string
                        depth:
                          description: 'The deepest check reached: bus, nodes, driver or compute.'
                          enum:
                          - bus
                          - compute
                          - driver
                          - nodes
                          type: string
                        reason:
                          description: The cause, as one word.
                          type: string
                        message:
                          maxLength: 1024
                          description: The cause, for people.
                          type: string
                        deferred:
                          description: Checks put off because the GPU is busy.
                          type: array
                          items:
                            enum:
                            - bus
                            - compute
                            - driver
                            - nodes
                            type: string
                        fingerprint:
                          description: A digest of all that the verdict depends on.
                          type: string
                        since:
                          format: date-time
                          description: When this verdict was first reached.
                          type: string
                      required:
                      - result
                      - depth
                      - reason
                      - message
                    repairs:
                      description: What has been done about the GPU. Absent once it has been well for
                        healing.stableAfter.
                      type: object
                      properties:
                        attempts:
                          description: How often each remedy has been tried.
                          type: object
                          additionalProperties:
                            type: integer
                        outlook:
                          maxLength: 1024
                          description: What happens next, or why nothing does.
                          type: string
                        flaps:
                          description: How often it has failed, other than by its device nodes.
                          type: integer
                        quarantined:
                          description: It is kept out, and no remedy is tried.
                          type: boolean
                        drained:
                          description: An administrator has taken it out.
                          type: boolean
                        reason:
                          description: The reason of its trouble, or of the last that was repaired.
                          type: string
                        since:
                          format: date-time
                          description: When that trouble began, or when it ended.
                          type: string
                        recovered:
                          description: It has passed its checks since.
                          type: boolean
                        reported:
                          description: The hardware or its driver reported it, not a probe.
                          type: boolean
                        stage:
                          enum:
                          - Failed
                          - Helped
                          - Pending
                          - Trying
                          description: How far the remedies that disrupt have come, if it has any.
                          type: string
                    devices:
                      description: What it offers.
                      type: array
                      items:
                        description: A whole GPU or a partition, as the kubelet knows it.
                        type: object
                        properties:
                          id:
                            description: The device id.
                            type: string
                          resource:
                            description: The resource that it is counted under, or its DeviceClass.
                            type: string
                          healthy:
                            description: Whether it holds a passing verdict.
                            type: boolean
                          selector:
                            description: 'For a VM''s device: its PCI ids, or its mdev type''s name.'
                            type: string
                          mediated:
                            description: A VM gets it as a mediated device, not as a PCI one.
                            type: boolean
                          names:
                            description: The vendor's name for it, and then any that tells its size.
                            type: array
                            items:
                              type: string
                          share:
                            description: How many pods can have one device at a time, and by what means.
                            type: object
                            properties:
                              replicas:
                                description: How many times the device is offered.
                                type: integer
                              strategy:
                                description: How the pods take turns.
                                enum:
                                - mps
                                - time-slicing
                                type: string
                              resourceName:
                                description: In place of the vendor's name for it.
                                type: string
                              oneOnly:
                                description: A container that asks for several is refused.
                                type: boolean
                              distinct:
                                description: A container that would get two of them is refused.
                                type: boolean
                          holders:
                            description: The pods that hold it or a replica of it.
                            type: array
                            items:
                              type: string
                          heldReplicas:
                            description: If it is shared, the replicas that each of them has.
                            type: object
                            additionalProperties:
                              type: array
                              items:
                                type: integer
                          claim:
                            description: The ResourceClaim that has it, as namespace/name.
                            type: string
                        required:
                        - id
                        - resource
                        - healthy
                    holders:
                      description: The pods that hold it, as namespace/name.
                      type: array
                      items:
                        type: string
                    monitors:
                      description: The pods that monitor its vendor's GPUs.
                      type: array
                      items:
                        type: string
                  required:
                  - address
                  - vendor
                  - index
              drivers:
                description: The drivers of those GPUs.
                type: array
                items:
                  description: One vendor's driver.
                  type: object
                  properties:
                    vendor:
                      description: nvidia, amd or intel.
                      type: string
                    mode:
                      enum:
                      - container
                      - vm-passthrough
                      - vm-vgpu
                      description: What it serves. Absent if none is installed.
                      type: string
                    onHost:
                      description: It is part of the host, so no operand brings one.
                      type: boolean
                    ready:
                      description: It is loaded, and has finished starting.
                      type: boolean
                    inTheWay:
                      description: Modules and mounts that a new driver container would meet.
                      type: array
                      items:
                        type: string
                    version:
                      description: The loaded module's, if a container may bring it.
                      type: string
                    digest:
                      description: The digest of the build that loaded it, if a container did.
                      type: string
                    awaits:
                      maxLength: 1024
                      description: What a driver container cannot start without.
                      type: string
                    needsReload:
                      description: gpusteward has unbound one of its GPUs, so none computes until it is
                        reloaded.
                      type: boolean
                    cannotReload:
                      maxLength: 1024
                      description: Why its module cannot be reloaded from the host.
                      type: string
                  required:
                  - vendor
              steps:
                description: What is left to do, in order.
                type: array
                items:
                  description: One thing that is left to do.
                  type: object
                  properties:
                    action:
                      description: What kind of thing.
                      enum:
                      - AwaitDaemon
                      - AwaitVGPUs
                      - Bind
                      - Carve
                      - ClearDriver
                      - Drain
                      - MendNodes
                      - Partition
                      - Reboot
                      - ReloadDriver
                      - RemoveVFs
                      - RemoveVGPUs
                      - ResetGPU
                      - Restore
                      - Retire
                      - SetVFs
                      - SetVGPUs
                      - Share
                      - StartDaemon
                      - StartDriver
                      - StartOperands
                      - StartServices
                      - StopDaemon
                      - StopDriver
                      - StopOperands
                      - StopServices
                      type: string
                    text:
                      maxLength: 1024
                      description: The same, for people.
                      type: string
                    vendor:
                      description: Whose GPUs or driver it concerns.
                      type: string
                    gpus:
                      description: The PCI addresses of the GPUs that it concerns.
                      type: array
                      items:
                        type: string
                    disruptive:
                      description: Those GPUs must be emptied first.
                      type: boolean
                    bystanders:
                      description: Those of the GPUs that it does not change, but whose work it stops.
                      type: array
                      items:
                        type: string
                    operands:
                      description: The operands that it stops or starts.
                      type: array
                      items:
                        type: string
                    vgpus:
                      description: The vGPUs to end up with.
                      type: object
                      additionalProperties:
                        type: integer
                    vfs:
                      description: The virtual functions to end up with.
                      type: integer
                    replicas:
                      description: The clients that its daemon is for.
                      type: integer
                    mig:
                      description: NVIDIA's MIG mode, and exactly these instances.
                      type: object
                      properties:
                        enabled:
                          description: With false, the GPU is whole.
                          type: boolean
                        devices:
                          description: 'How many of each profile every GPU gets, such as {3g.40gb: 2}.'
                          maxProperties: 8
                          type: object
                          additionalProperties:
                            minimum: 1
                            maximum: 8
                            type: integer
                        onDemand:
                          description: Offer every possible instance through DRA, and make each when it
                            is claimed.
                          type: boolean
                    partition:
                      description: AMD's partition modes. One that is not given stays as it is.
                      type: object
                      properties:
                        compute:
                          enum:
                          - CPX
                          - DPX
                          - QPX
                          - SPX
                          - TPX
                          description: How the compute units are divided.
                          type: string
                        memory:
                          enum:
                          - NPS1
                          - NPS2
                          - NPS3
                          - NPS4
                          - NPS6
                          - NPS8
                          description: How the memory is divided. A change reloads the driver.
                          type: string
                    partitions:
                      description: The modes that a reload sets, by PCI address.
                      type: object
                      additionalProperties:
                        description: AMD's partition modes. One that is not given stays as it is.
                        type: object
                        properties:
                          compute:
                            enum:
                            - CPX
                            - DPX
                            - QPX
                            - SPX
                            - TPX
                            description: How the compute units are divided.
                            type: string
                          memory:
                            enum:
                            - NPS1
                            - NPS2
                            - NPS3
                            - NPS4
                            - NPS6
                            - NPS8
                            description: How the memory is divided. A change reloads the driver.
                            type: string
                    slices:
                      description: The partitions that its first GPU ends up with.
                      type: array
                      items:
                        description: One hardware partition. Those that have the same start share their
                          memory.
                        type: object
                        properties:
                          profile:
                            description: Its kind, such as 3g.40gb or dpx_nps1.
                            type: string
                          start:
                            description: Where it begins, in the units of the GPU's width.
                            type: integer
                          size:
                            description: How many of those units it takes.
                            type: integer
                          device:
                            description: Its device id. Absent if it cannot be used, or is to come.
                            type: string
                        required:
                        - profile
                    services:
                      description: The host's services that it stops or starts.
                      type: array
                      items:
                        type: string
                    keeps:
                      description: The devices that serve on, and how many replicas of each.
                      type: object
                      additionalProperties:
                        type: integer
                  required:
                  - action
                  - text
              ask:
                description: The agent asks to take GPUs out of service.
                type: object
                properties:
                  id:
                    description: New whenever the GPUs would have to be emptied afresh.
                    type: string
                  cause:
                    maxLength: 1024
                    description: What for.
                    type: string
                  gpus:
                    description: Their PCI addresses.
                    type: array
                    items:
                      type: string
                  resources:
                    description: The resources that shrink.
                    type: array
                    items:
                      type: string
                  pods:
                    description: The pods that hold the GPUs, as namespace/name.
                    type: array
                    items:
                      type: string
                  withdrawn:
                    description: The kubelet can no longer hand the GPUs out.
                    type: boolean
                  idle:
                    description: As far as the agent sees, nothing uses them.
                    type: boolean
                  begun:
                    description: Something has been changed, so there is no simple undo.
                    type: boolean
                  repair:
                    description: It is for a repair, which goes first.
                    type: boolean
                  stranded:
                    description: Those of the pods whose GPU has been dead for healing.forceAfter.
                    type: array
                    items:
                      type: string
                required:
                - id
                - cause
                - gpus
              operands:
                type: array
                items:
                  type: string
                description: The operands to run now. Absent until that is known.
              resources:
                description: What is offered.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
                maxItems: 128
                type: array
                items:
                  description: One device list that the kubelet has been sent.
                  type: object
                  properties:
                    name:
                      description: The resource name.
                      type: string
                    capacity:
                      minimum: 0
                      maximum: 65536
                      description: Devices in the list.
                      type: integer
                    allocatable:
                      minimum: 0
                      maximum: 65536
                      description: Healthy devices in the list.
                      type: integer
                    confirmed:
                      description: Identifies the list, once the kubelet has confirmed it.
                      type: string
                  required:
                  - name
                  - capacity
                  - allocatable
              dra:
                description: What the cluster and the node lack for DRA. Absent until a GPU is asked to
                  use it.
                type: object
                properties:
                  obstacle:
                    maxLength: 1024
                    description: Why no GPU can be offered through it.
                    type: string
                  onDemandObstacle:
                    maxLength: 1024
                    description: Why none can be divided on demand.
                    type: string
              claimable:
                description: How many devices its ResourceSlices list.
                type: integer
              orphans:
                description: The UIDs of pods that cannot start, as their claim's device is gone or broken.
                maxItems: 256
                type: array
                items:
                  type: string
              stranded:
                description: The pods that hold a device which has failed, or on which they cannot start.
                maxItems: 256
                type: array
                items:
                  description: A pod that holds a device which has failed, or on which it cannot start.
                  type: object
                  properties:
                    pod:
                      description: As namespace/name.
                      type: string
                    cause:
                      maxLength: 1024
                      description: The GPU and its fault.
                      type: string
                    resource:
                      description: The resource that the pod has the device as.
                      type: string
                    dead:
                      description: The GPU is known to be dead, so even a running pod leaves.
                      type: boolean
                  required:
                  - pod
                  - cause
              offering:
                description: What a rollout judges the node by.
                type: object
                properties:
                  hardware:
                    description: Its GPUs' PCI ids and their numbers. Like nodes share it.
                    type: string
                  gpus:
                    description: The GPUs that offer a device, or whose VFs do.
                    type: array
                    items:
                      type: string
                  failing:
                    description: Why each GPU fails, unless the hardware itself reports a fault.
                    type: object
                    additionalProperties:
                      maxLength: 1024
                      type: string
                  pods:
                    description: How many pods hold its GPUs.
                    type: integer
                  unchecked:
                    description: Every GPU is busy, so its checks have been put off.
                    type: boolean
                  refused:
                    description: The request is refused, and an earlier one is served.
                    type: boolean
              labels:
                type: object
                additionalProperties:
                  type: string
                description: The labels that describe the GPUs. Absent until they are known.
                maxProperties: 512
              annotations:
                description: The annotations that describe them. They are known when the labels are.
                maxProperties: 8
                type: object
                additionalProperties:
                  maxLength: 32768
                  type: string
              stoppedServices:
                description: The host's services that are held stopped for a change.
                type: array
                items:
                  type: string
              warnings:
                description: Flaws that cost no GPU.
                maxItems: 32
                type: array
                items:
                  maxLength: 1024
                  type: string
              news:
                description: The latest faults and repairs.
                maxItems: 32
                type: array
                items:
                  description: Something that has happened to a GPU. The controller makes events of it.
                  type: object
                  properties:
                    id:
                      description: Tells it from all others.
                      pattern: ^[0-9a-f]{1,20}$
                      type: string
                    time:
                      format: date-time
                      description: When it happened.
                      type: string
                    reason:
                      description: The event's reason.
                      enum:
                      - GPUDrained
                      - GPUError
                      - GPUFault
                      - GPUQuarantined
                      - GPUReleased
                      - GPURepair
                      - GPURepairFailed
                      - GPURepaired
                      type: string
                    message:
                      maxLength: 1024
                      description: The event's message.
                      type: string
                    pods:
                      description: The pods that had the GPU.
                      maxItems: 64
                      type: array
                      items:
                        type: string
                  required:
                  - id
                  - time
                  - reason
                  - message
              checkpoint:
                description: The agent's own copy of its records, requests and claims, for when its disk
                  has none.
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
