# A Prometheus rule file. Each alert has a section in docs/tasks/monitoring.md that says what to do.
# Where a rule leaves out `reason`, that is so that a change of reason does not restart its clock.
# GPUs and nodes that only wait for a halted remedy are left to GPURemedyHalted.
groups:
  - name: gpusteward
    rules:
      - alert: GPURolloutHalted
        expr: max by (node, what, cause) (gpusteward_rollout_halted{kind!="Remedy"})
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: An edit has done harm, or would, and spreads no further.
          description: >-
            Halted{{ with $labels.node }} on the canary {{ . }}{{ end }}: {{ $labels.what }}
            ({{ $labels.cause }}). Nodes that wait: {{ $value }}.
            Revert or correct the edit, or run `gpusteward rollout resume`.

      - alert: GPURemedyHalted
        expr: max by (node, reason, cause) (gpusteward_rollout_halted{kind="Remedy"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: GPUs of several nodes fail alike, and are not being repaired.
          description: >-
            The remedy for {{ $labels.reason }} has not helped on {{ $labels.node }}
            ({{ $labels.cause }}). Nodes that wait: {{ $value }}.
            Mend the cause, or run `gpusteward rollout resume` to try it on another node.

      - alert: GPUQuarantined
        expr: max by (node, vendor, gpu, address) (gpusteward_gpu_quarantined) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Repairs have not helped a GPU, or it keeps failing.
          description: >-
            {{ $labels.vendor }} GPU {{ $labels.gpu }} of {{ $labels.node }} is quarantined.
            Run `gpusteward explain {{ $labels.node }}`.

      - alert: GPUUnusable
        # A drained GPU that needs replacing keeps its fault's reason, and so this alert.
        expr: |
          max by (node, vendor, gpu, address) (
            gpusteward_gpu_verdict{result=~"Fault|CouldNotCheck", reason!="Drained"}
              unless on (reason) gpusteward_rollout_halted{kind="Remedy"}
          )
            unless on (node, address) gpusteward_gpu_quarantined == 1
            unless on (node) gpusteward_node_unready
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A GPU does not pass its checks, and has not been repaired.
          description: >-
            {{ $labels.vendor }} GPU {{ $labels.gpu }} of {{ $labels.node }} is not usable.
            Run `gpusteward explain {{ $labels.node }}`.

      - alert: GPUNodeNotReady
        expr: |
          max by (node) (
            gpusteward_node_unready unless on (reason) gpusteward_rollout_halted{kind="Remedy"}
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: None of a node's GPUs is usable.
          description: >-
            {{ $labels.node }} has no usable GPU. Run `gpusteward explain {{ $labels.node }}`.

      - alert: GPUNodeFailed
        # A canary that serves its last good revision again is left to GPURolloutHalted.
        expr: |
          max by (node) (
            gpusteward_node_unsettled{state="failed", reason!="RolledBack"}
              unless on (reason) gpusteward_rollout_halted{kind="Remedy"}
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node cannot reach what is asked of it.
          description: >-
            The request for {{ $labels.node }} is refused, or a step keeps failing.
            Run `gpusteward explain {{ $labels.node }}`.

      - alert: GPUBudgetBlocked
        expr: max(gpusteward_budget_blocked_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Changes and repairs wait behind nodes that do not finish.
          description: >-
            No node has been given a place for {{ $value | humanizeDuration }}.
            Run `gpusteward status`.

      - alert: GPUChangeAwaitsWork
        expr: max by (node) (gpusteward_node_awaiting_work_seconds) > 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A change waits for jobs or local data, and its GPUs take no new pods.
          description: >-
            {{ $labels.node }} has waited for {{ $value | humanizeDuration }}.
            `gpusteward explain {{ $labels.node }}` names the pods.

      - alert: GPUChangesTimingOut
        # More than one: `increase` extrapolates, so a single one counts for a little over 1.
        expr: sum(increase(gpusteward_changes_total{event="given_up"}[2h])) > 1.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pods or processes keep GPUs from being changed or repaired.
          description: >-
            Nodes keep giving up their place in the budget. Run `gpusteward status`.

      - alert: GPUStewardControllerDown
        # Only a leader that has read the whole cluster reports this.
        expr: absent(gpusteward_nodes)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No gpusteward controller is at work.
          description: >-
            New nodes stay tainted, and labels and conditions go stale. Read the controller's log.

      - alert: GPUStewardReconcileFailing
        expr: max by (queue) (gpusteward_queue_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The controller cannot write some of its objects.
          description: >-
            Keys that keep failing in the {{ $labels.queue }} queue: {{ $value }}.
            Read the controller's log.

      - alert: GPUStewardAgentUnreachable
        expr: |
          max by (node) (up{job="gpusteward-agent"}) == 0
            unless on (node) gpusteward_node_unready
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An agent cannot be scraped, so its GPUs raise no alerts.
          description: >-
            Prometheus does not reach port 8081 of the agent on {{ $labels.node }}.
