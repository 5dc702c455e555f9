# Prometheus rules. docs/telemetry.md in Dunnage's source says what to do about each.
groups:
  - name: dunnage
    rules:
      - alert: DunnageAbsent
        expr: absent(dunnage_worker_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Dunnage process is being scraped.

      - alert: DunnageNoLedger
        expr: >-
          group by (fleet) (dunnage_worker_ready)
          unless group by (fleet) (dunnage_leading{worker="ledger"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No ledger leads {{ $labels.fleet }}, so nothing is decided.

      - alert: DunnageStorageDamaged
        expr: max by (fleet) (dunnage_storage_damaged) == 1
        labels: {severity: critical}
        annotations:
          summary: NATS has lost data of {{ $labels.fleet }}, which is stopped until `dunnage recover` is run.

      # It knows a worker from having seen it, so one that is taken away on purpose alerts for a day.
      - alert: DunnageWorkerDown
        expr: >-
          group by (fleet, worker) (last_over_time(dunnage_worker_ready[1d]))
          unless group by (fleet, worker) (dunnage_worker_ready == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.worker }} of {{ $labels.fleet }} is ready.

      - alert: DunnageServerUnreachable
        expr: min by (fleet, server) (dunnage_server_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.fleet }} gets no answer from {{ $labels.server }}.

      - alert: DunnageWorkerFailing
        expr: sum by (fleet, worker) (increase(dunnage_restarts_total{cause="fault"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.worker }} of {{ $labels.fleet }} has met an unexpected error.

      - alert: DunnageWorkerInterrupted
        expr: sum by (fleet, worker) (increase(dunnage_restarts_total{cause="outage"}[5m])) > 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.worker }} of {{ $labels.fleet }} keeps having to start again.

      - alert: DunnageFleetBusy
        expr: min by (fleet) (dunnage_scrape_complete) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A process cannot read the gauges of {{ $labels.fleet }} in time.

      - alert: DunnageFleetUndecidable
        expr: max by (fleet, condition) (dunnage_fleet_condition{condition=~"stale|syncing"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The fleet {{ $labels.fleet }} is {{ $labels.condition }}, so nothing is decided.

      - alert: DunnageRemovalsHeld
        expr: max by (fleet) (dunnage_brake) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Much of {{ $labels.fleet }} seems to be gone, so no pool shrinks until that is confirmed.

      - alert: DunnageInboxBacklog
        expr: max by (fleet) (dunnage_inbox_backlog_events) > 5000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The ledger of {{ $labels.fleet }} is {{ $value }} events behind.

      - alert: DunnageMirrorBehind
        expr: max by (fleet, worker) (dunnage_mirror_lag_facts) > 5000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.worker }} of {{ $labels.fleet }} is {{ $value }} facts behind the log.

      - alert: DunnageRedisBehind
        expr: max by (fleet) (dunnage_redis_lag_facts) > 5000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Redis is {{ $value }} facts behind the log of {{ $labels.fleet }}.

      - alert: DunnageDeadLetters
        expr: sum by (fleet) (increase(dunnage_dead_letters_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Events for {{ $labels.fleet }} were rejected.

      - alert: DunnageProposalsRefused
        expr: >-
          sum by (fleet, worker) (rate(dunnage_proposals_total{outcome="refused"}[5m]))
          / sum by (fleet, worker) (rate(dunnage_proposals_total[5m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The ledger refuses most of what the {{ $labels.worker }} of {{ $labels.fleet }} proposes.

      - alert: DunnageDecisionsSlow
        expr: histogram_quantile(0.99, sum by (fleet, le) (rate(dunnage_decision_seconds_bucket[5m]))) > 0.025
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The slowest decisions in {{ $labels.fleet }} take over 25 ms each.

      # A scheduler that only observes leaves every workload pending.
      - alert: DunnageWorkloadsUndecided
        expr: >-
          max by (fleet) (dunnage_oldest_wait_seconds{state="pending"}) > 300
          unless on (fleet) dunnage_worker_ready{worker="scheduler", mode!="act"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A workload of {{ $labels.fleet }} has had no decision for {{ $value | humanizeDuration }}.

      - alert: DunnageWorkloadsUnschedulable
        expr: max by (fleet) (dunnage_oldest_wait_seconds{state="unschedulable"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A workload of {{ $labels.fleet }} has had no node for {{ $value | humanizeDuration }}.

      - alert: DunnagePlatformCallsFailing
        expr: >-
          sum by (fleet, call) (rate(dunnage_actuator_calls_total{outcome="failed"}[5m]))
          / sum by (fleet, call) (rate(dunnage_actuator_calls_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The platform of {{ $labels.fleet }} fails many {{ $labels.call }} calls.

      - alert: DunnageClockSkew
        expr: max by (fleet, clock) (abs(dunnage_clock_skew_seconds)) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.clock }} clock differs from the time of {{ $labels.fleet }} by {{ $value }} s.

      - alert: DunnageNodeDead
        expr: max by (fleet, node) (dunnage_dead_node_workloads) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The node {{ $labels.node }} of {{ $labels.fleet }} is not ready, and holds {{ $value }} of its workloads.

      - alert: DunnageFailoverCoverLost
        expr: max by (fleet, key) (dunnage_failover_uncovered_workloads) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} protected workloads of {{ $labels.fleet }} have no room to restart if their {{ $labels.key }} domain fails."

      - alert: DunnageReservationShort
        expr: >
          max by (fleet, reservation) (dunnage_reservation_slots{field="wanted"})
          - max by (fleet, reservation) (dunnage_reservation_slots{field="held"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The reservation {{ $labels.reservation }} of {{ $labels.fleet }} lacks {{ $value }} of its slots.

      - alert: DunnageMoveOverdue
        expr: max by (fleet) (dunnage_moves_overdue) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A move in {{ $labels.fleet }} is overdue, and holds room on two nodes.

      - alert: DunnageEvictionOverdue
        expr: max by (fleet) (dunnage_victims{state="overdue"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An evicted workload of {{ $labels.fleet }} has not ended, and keeps its room.

      - alert: DunnageGuaranteeNotMet
        expr: >-
          max by (fleet, quota, resource) (dunnage_quota_resources{field="waiting"} > 0)
          + max by (fleet, quota, resource) (dunnage_quota_resources{field="used"})
          <= max by (fleet, quota, resource) (dunnage_quota_resources{field="guaranteed"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The quota {{ $labels.quota }} of {{ $labels.fleet }} waits for {{ $labels.resource }} that it is guaranteed.

      - alert: DunnagePoolBlocked
        expr: max by (fleet, pool) (dunnage_pool_blocked) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.pool }} of {{ $labels.fleet }} cannot grow.

      - alert: DunnageNodesOverloaded
        expr: max by (fleet) (dunnage_nodes_over{bound="limit"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: More is reserved than there is on {{ $value }} of the nodes of {{ $labels.fleet }}.
