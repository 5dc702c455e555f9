# For `promtool test rules`. Each alert is shown to be silent at one time, and to fire for just one series at another.
rule_files: [alerts.yaml]
tests:
  - name: Every process goes
    interval: 1m
    input_series:
      - {series: 'dunnage_worker_ready{fleet="a", worker="ledger"}', values: 1x5 stale}
    alert_rule_test:
      - {alertname: DunnageAbsent, eval_time: 9m}
      - alertname: DunnageAbsent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No Dunnage process is being scraped."}

  - name: A take-over is no alarm, but a standby that never leads is
    interval: 1m
    input_series:
      - {series: 'dunnage_worker_ready{fleet="a", worker="ledger"}', values: 1x20}
      - {series: 'dunnage_leading{fleet="a", worker="ledger"}', values: 1 1 0x18}
      - {series: 'dunnage_leading{fleet="a", worker="packleft"}', values: 1x20}
      - {series: 'dunnage_worker_ready{fleet="b", worker="ledger"}', values: 1x20}
      - {series: 'dunnage_leading{fleet="b", worker="ledger", instance="x"}', values: 1 1 0x18}
      - {series: 'dunnage_leading{fleet="b", worker="ledger", instance="y"}', values: 0 0 0 1x17}
    alert_rule_test:
      - {alertname: DunnageNoLedger, eval_time: 3m}
      - alertname: DunnageNoLedger
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations: {summary: "No ledger leads a, so nothing is decided."}

  - name: One process finds that the log is damaged
    interval: 1m
    input_series:
      - {series: 'dunnage_storage_damaged{fleet="a", instance="x"}', values: 0 0 1x5}
      - {series: 'dunnage_storage_damaged{fleet="a", instance="y"}', values: 0x7}
      - {series: 'dunnage_storage_damaged{fleet="b", instance="x"}', values: 0x7}
    alert_rule_test:
      - {alertname: DunnageStorageDamaged, eval_time: 1m}
      - alertname: DunnageStorageDamaged
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations: {summary: "NATS has lost data of a, which is stopped until `dunnage recover` is run."}

  - name: A worker's last replica vanishes, while another worker keeps one
    interval: 1m
    input_series:
      - {series: 'dunnage_worker_ready{fleet="a", worker="actuator"}', values: 1 1 stale}
      - {series: 'dunnage_worker_ready{fleet="a", worker="scheduler", instance="x"}', values: 0x60}
      - {series: 'dunnage_worker_ready{fleet="a", worker="scheduler", instance="y"}', values: 1x60}
    alert_rule_test:
      - {alertname: DunnageWorkerDown, eval_time: 5m}
      - alertname: DunnageWorkerDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, worker: actuator}
            exp_annotations: {summary: "No actuator of a is ready."}

  - name: One process loses Redis
    interval: 1m
    input_series:
      - {series: 'dunnage_server_up{fleet="a", server="redis", instance="x"}', values: 1 0x9}
      - {series: 'dunnage_server_up{fleet="a", server="redis", instance="y"}', values: 1x10}
      - {series: 'dunnage_server_up{fleet="a", server="nats"}', values: 1x10}
    alert_rule_test:
      - {alertname: DunnageServerUnreachable, eval_time: 2m}
      - alertname: DunnageServerUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, server: redis}
            exp_annotations: {summary: "A worker of a gets no answer from redis."}

  - name: One fault alerts for a while, and an outage does not
    interval: 1m
    input_series:
      - {series: 'dunnage_restarts_total{fleet="a", worker="packleft", cause="fault"}', values: 0 0 1x20}
      - {series: 'dunnage_restarts_total{fleet="a", worker="ledger", cause="outage"}', values: 0+1x22}
    alert_rule_test:
      - {alertname: DunnageWorkerFailing, eval_time: 20m}
      - alertname: DunnageWorkerFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, worker: packleft}
            exp_annotations: {summary: "The packleft of a has met an unexpected error."}

  - name: Interruptions alert only if they go on
    interval: 1m
    input_series:
      - {series: 'dunnage_restarts_total{fleet="a", worker="watcher", cause="outage"}', values: 0+30x20}
      - {series: 'dunnage_restarts_total{fleet="a", worker="ledger", cause="outage"}', values: 0 60x19}
    alert_rule_test:
      - {alertname: DunnageWorkerInterrupted, eval_time: 8m}
      - alertname: DunnageWorkerInterrupted
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, worker: watcher}
            exp_annotations: {summary: "The watcher of a keeps having to start again."}

  - name: One fleet's thread is stuck
    interval: 1m
    input_series:
      - {series: 'dunnage_scrape_complete{fleet="a"}', values: 0x10}
      - {series: 'dunnage_scrape_complete{fleet="b"}', values: 1x10}
    alert_rule_test:
      - {alertname: DunnageFleetBusy, eval_time: 3m}
      - alertname: DunnageFleetBusy
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "A process cannot read the gauges of a in time."}

  - name: Staleness alerts, but not a short sync or a pause
    interval: 1m
    input_series:
      - {series: 'dunnage_fleet_condition{fleet="a", condition="stale"}', values: 1x10}
      - {series: 'dunnage_fleet_condition{fleet="b", condition="syncing"}', values: 1 1 0x8}
      - {series: 'dunnage_fleet_condition{fleet="b", condition="paused"}', values: 1x10}
    alert_rule_test:
      - {alertname: DunnageFleetUndecidable, eval_time: 3m}
      - alertname: DunnageFleetUndecidable
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, condition: stale}
            exp_annotations: {summary: "The fleet a is stale, so nothing is decided."}

  - name: Held removals alert until they are confirmed
    interval: 1m
    input_series:
      - {series: 'dunnage_brake{fleet="a", kind="workloads"}', values: 0 1x4 0x4}
    alert_rule_test:
      - alertname: DunnageRemovalsHeld
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "Much of a seems to be gone, so no pool shrinks until that is confirmed."}
      - {alertname: DunnageRemovalsHeld, eval_time: 8m}

  - name: A backlog alerts, but not a burst
    interval: 1m
    input_series:
      - {series: 'dunnage_inbox_backlog_events{fleet="a"}', values: 6000x10}
      - {series: 'dunnage_inbox_backlog_events{fleet="b"}', values: 90000 40000 10x8}
    alert_rule_test:
      - {alertname: DunnageInboxBacklog, eval_time: 1m}
      - alertname: DunnageInboxBacklog
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "The ledger of a is 6000 events behind."}

  - name: One replica falls behind
    interval: 1m
    input_series:
      - {series: 'dunnage_mirror_lag_facts{fleet="a", worker="scheduler", instance="x"}', values: 6000x10}
      - {series: 'dunnage_mirror_lag_facts{fleet="a", worker="scheduler", instance="y"}', values: 0x10}
      - {series: 'dunnage_mirror_lag_facts{fleet="a", worker="api"}', values: 200x10}
    alert_rule_test:
      - {alertname: DunnageMirrorBehind, eval_time: 3m}
      - alertname: DunnageMirrorBehind
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, worker: scheduler}
            exp_annotations: {summary: "A scheduler of a is 6000 facts behind the log."}

  - name: Redis gets time to be rebuilt
    interval: 1m
    input_series:
      - {series: 'dunnage_redis_lag_facts{fleet="a"}', values: 6000x15}
      - {series: 'dunnage_redis_lag_facts{fleet="b"}', values: 900000x7 0x7}
    alert_rule_test:
      - {alertname: DunnageRedisBehind, eval_time: 7m}
      - alertname: DunnageRedisBehind
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "Redis is 6000 facts behind the log of a."}

  - name: A new dead letter alerts, but not a restart of the ledger
    interval: 1m
    input_series:
      - {series: 'dunnage_dead_letters_total{fleet="a"}', values: 0 0 1x20}
      - {series: 'dunnage_dead_letters_total{fleet="b"}', values: 5 5 0x20}
    alert_rule_test:
      - {alertname: DunnageDeadLetters, eval_time: 20m}
      - alertname: DunnageDeadLetters
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "Events for a were rejected."}

  - name: Refusals alert only when they are the most
    interval: 1m
    input_series:
      - {series: 'dunnage_proposals_total{fleet="a", worker="scheduler", outcome="refused"}', values: 0+60x25}
      - {series: 'dunnage_proposals_total{fleet="a", worker="scheduler", outcome="accepted"}', values: 0+10x25}
      - {series: 'dunnage_proposals_total{fleet="b", worker="scheduler", outcome="refused"}', values: 0+60x25}
      - {series: 'dunnage_proposals_total{fleet="b", worker="scheduler", outcome="accepted"}', values: 0+600x25}
      - {series: 'dunnage_proposals_total{fleet="idle", worker="scheduler", outcome="refused"}', values: 7x25}
    alert_rule_test:
      - {alertname: DunnageProposalsRefused, eval_time: 10m}
      - alertname: DunnageProposalsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, worker: scheduler}
            exp_annotations: {summary: "The ledger refuses most of what the scheduler of a proposes."}

  - name: A tenth of one fleet's decisions are slow
    interval: 1m
    input_series:
      - {series: 'dunnage_decision_seconds_bucket{fleet="a", le="0.025"}', values: 0+90x25}
      - {series: 'dunnage_decision_seconds_bucket{fleet="a", le="0.1"}', values: 0+100x25}
      - {series: 'dunnage_decision_seconds_bucket{fleet="a", le="+Inf"}', values: 0+100x25}
      - {series: 'dunnage_decision_seconds_bucket{fleet="b", le="0.025"}', values: 0+999x25}
      - {series: 'dunnage_decision_seconds_bucket{fleet="b", le="0.1"}', values: 0+1000x25}
      - {series: 'dunnage_decision_seconds_bucket{fleet="b", le="+Inf"}', values: 0+1000x25}
    alert_rule_test:
      - {alertname: DunnageDecisionsSlow, eval_time: 10m}
      - alertname: DunnageDecisionsSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "The slowest decisions in a take over 25 ms each."}

  - name: Pending workloads alert unless the scheduler only observes
    interval: 1m
    input_series:
      - {series: 'dunnage_oldest_wait_seconds{fleet="a", state="pending"}', values: 0+60x15}
      - {series: 'dunnage_worker_ready{fleet="a", worker="scheduler", mode="act"}', values: 1x15}
      - {series: 'dunnage_oldest_wait_seconds{fleet="b", state="pending"}', values: 0+60x15}
      - {series: 'dunnage_worker_ready{fleet="b", worker="scheduler", mode="observe"}', values: 1x15}
    alert_rule_test:
      - {alertname: DunnageWorkloadsUndecided, eval_time: 9m}
      - alertname: DunnageWorkloadsUndecided
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations: {summary: "A workload of a has had no decision for 12m 0s."}

  - name: A workload gets time for a new node to come
    interval: 1m
    input_series:
      - {series: 'dunnage_oldest_wait_seconds{fleet="a", state="unschedulable"}', values: 0+60x45}
      - {series: 'dunnage_oldest_wait_seconds{fleet="b", state="foreign"}', values: 0+60x45}
    alert_rule_test:
      - {alertname: DunnageWorkloadsUnschedulable, eval_time: 30m}
      - alertname: DunnageWorkloadsUnschedulable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "A workload of a has had no node for 40m 0s."}

  - name: Failed calls alert, but not those that are put off
    interval: 1m
    input_series:
      - {series: 'dunnage_actuator_calls_total{fleet="a", call="mark", outcome="failed"}', values: 0+2x20}
      - {series: 'dunnage_actuator_calls_total{fleet="a", call="move", outcome="put_off"}', values: 0+30x20}
      - {series: 'dunnage_actuator_calls_total{fleet="a", call="place", outcome="failed"}', values: 0+1x20}
      - {series: 'dunnage_actuator_calls_total{fleet="a", call="place", outcome="done"}', values: 0+50x20}
    alert_rule_test:
      - {alertname: DunnagePlatformCallsFailing, eval_time: 8m}
      - alertname: DunnagePlatformCallsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, call: mark}
            exp_annotations: {summary: "The platform of a fails many mark calls."}

  - name: A move stays overdue
    interval: 1m
    input_series:
      - {series: 'dunnage_moves_overdue{fleet="a"}', values: 1x10}
      - {series: 'dunnage_moves_overdue{fleet="b"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: DunnageMoveOverdue, eval_time: 3m}
      - alertname: DunnageMoveOverdue
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "A move in a is overdue, and holds room on two nodes."}

  - name: A clock that stays wrong alerts, whether it is ahead or behind
    interval: 1m
    input_series:
      - {series: 'dunnage_clock_skew_seconds{fleet="a", clock="host"}', values: -90x20}
      - {series: 'dunnage_clock_skew_seconds{fleet="a", clock="nats"}', values: 1x20}
    alert_rule_test:
      - {alertname: DunnageClockSkew, eval_time: 5m}
      - alertname: DunnageClockSkew
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, clock: host}
            exp_annotations: {summary: "A host clock differs from the time of a by 90 s."}

  - name: A pool's first back-off is no alarm
    interval: 1m
    input_series:
      - {series: 'dunnage_pool_blocked{fleet="a", pool="gpu"}', values: 1x20}
      - {series: 'dunnage_pool_blocked{fleet="a", pool="general"}', values: 1x5 0x14}
    alert_rule_test:
      - {alertname: DunnagePoolBlocked, eval_time: 10m}
      - alertname: DunnagePoolBlocked
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, pool: gpu}
            exp_annotations: {summary: "The pool gpu of a cannot grow."}

  - name: Overload alerts, but not a node above its watermark
    interval: 1m
    input_series:
      - {series: 'dunnage_nodes_over{fleet="a", bound="limit"}', values: 2x40}
      - {series: 'dunnage_nodes_over{fleet="b", bound="watermark"}', values: 9x40}
    alert_rule_test:
      - {alertname: DunnageNodesOverloaded, eval_time: 20m}
      - alertname: DunnageNodesOverloaded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "More is reserved than there is on 2 of the nodes of a."}

  - name: A node that stays dead alerts by name, but not one that is back or empty within a minute
    interval: 1m
    input_series:
      - {series: 'dunnage_dead_node_workloads{fleet="a", node="h1"}', values: 3x10}
      - {series: 'dunnage_dead_node_workloads{fleet="a", node="h2"}', values: 5 5 stale}
    alert_rule_test:
      - {alertname: DunnageNodeDead, eval_time: 1m}
      - alertname: DunnageNodeDead
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, node: h1}
            exp_annotations: {summary: "The node h1 of a is not ready, and holds 3 of its workloads."}

  - name: Lost cover alerts for its key, unless it is soon regained
    interval: 1m
    input_series:
      - {series: 'dunnage_failover_uncovered_workloads{fleet="a", key="rack"}', values: 4x10}
      - {series: 'dunnage_failover_uncovered_workloads{fleet="a", key="@name"}', values: 2 2 2 0x8}
    alert_rule_test:
      - {alertname: DunnageFailoverCoverLost, eval_time: 4m}
      - alertname: DunnageFailoverCoverLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, key: rack}
            exp_annotations: {summary: 4 protected workloads of a have no room to restart if their rack domain fails.}

  - name: A reservation that lacks slots alerts, but not one that has yet to begin
    interval: 1m
    input_series:
      - {series: 'dunnage_reservation_slots{fleet="a", reservation="launch", field="wanted"}', values: 10x20}
      - {series: 'dunnage_reservation_slots{fleet="a", reservation="launch", field="held"}', values: 7x20}
      - {series: 'dunnage_reservation_slots{fleet="a", reservation="later", field="wanted"}', values: 0x20}
      - {series: 'dunnage_reservation_slots{fleet="a", reservation="later", field="held"}', values: 0x20}
    alert_rule_test:
      - {alertname: DunnageReservationShort, eval_time: 10m}
      - alertname: DunnageReservationShort
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, reservation: launch}
            exp_annotations: {summary: The reservation launch of a lacks 3 of its slots.}

  - name: A victim that is overdue alerts, but not one that is ending
    interval: 1m
    input_series:
      - {series: 'dunnage_victims{fleet="a", state="overdue"}', values: 1x10}
      - {series: 'dunnage_victims{fleet="b", state="ending"}', values: 3x10}
    alert_rule_test:
      - {alertname: DunnageEvictionOverdue, eval_time: 2m}
      - alertname: DunnageEvictionOverdue
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations: {summary: "An evicted workload of a has not ended, and keeps its room."}

  - name: Waiting within a guarantee alerts, but not waiting to borrow
    interval: 1m
    input_series:
      - {series: 'dunnage_quota_resources{fleet="a", quota="owed", resource="gpu", field="guaranteed"}', values: 8x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="owed", resource="gpu", field="used"}', values: 2x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="owed", resource="gpu", field="waiting"}', values: 4x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="greedy", resource="gpu", field="guaranteed"}', values: 8x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="greedy", resource="gpu", field="used"}', values: 6x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="greedy", resource="gpu", field="waiting"}', values: 4x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="idle", resource="gpu", field="guaranteed"}', values: 8x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="idle", resource="gpu", field="used"}', values: 2x40}
      - {series: 'dunnage_quota_resources{fleet="a", quota="idle", resource="gpu", field="waiting"}', values: 0x40}
    alert_rule_test:
      - {alertname: DunnageGuaranteeNotMet, eval_time: 20m}
      - alertname: DunnageGuaranteeNotMet
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, quota: owed, resource: gpu}
            exp_annotations: {summary: "The quota owed of a waits for gpu that it is guaranteed."}
