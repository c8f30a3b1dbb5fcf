# Prometheus alert rules for a Verifier node, scraped under the job name `verifier`.
# `page` means that a jailing or the bond is at stake now; `ticket` can wait for the morning.
groups:
  - name: verifier
    rules:
      - alert: VerifierDownWithDuties
        expr: up{job="verifier"} == 0 and on (instance) last_over_time(verifier_at_risk[30m]) > 0
        labels: {severity: page}
        annotations:
          summary: The node went down with a duty open. Start it before the deadline.

      - alert: VerifierDown
        expr: up{job="verifier"} == 0 or absent(up{job="verifier"})
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The node does not answer.

      - alert: VerifierBlindWithDuties
        expr: verifier_obstacle{name=~"starting|chain|key"} == 1 and on (instance) verifier_at_risk > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A duty is open, and the node has trouble with {{ $labels.name }}. See /ready.

      - alert: VerifierCannotScore
        expr: verifier_obstacle{name="model"} == 1 and on (instance) verifier_queue_duties > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A duty waits for a model that is not loaded.

      - alert: VerifierDutyFailed
        expr: increase(verifier_duties_total{outcome=~"missed|foreign|unknown"}[30m]) > 0
        labels: {severity: page}
        annotations:
          summary: A duty ended as {{ $labels.outcome }}. Run `verifier board`.

      - alert: VerifierOneMissFromABan
        expr: verifier_jail_count >= 2
        labels: {severity: page}
        annotations:
          summary: The operator has {{ $value }} jailings. Run `verifier doctor`.

      - alert: VerifierJailed
        expr: verifier_jail_count == 1
        labels: {severity: ticket}
        annotations:
          summary: The operator has a jailing. A clean duty clears it.

      - alert: VerifierKeyTrouble
        expr: verifier_obstacle{name=~"key|foreign_commit"} == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The service key is revoked, in use elsewhere, or about to be replaced. See /ready.

      - alert: VerifierTakesNoDuties
        expr: verifier_obstacle{name!="draining"} == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: No hand has been raised for 15 minutes, because of {{ $labels.name }}. See /ready.

      - alert: VerifierCloseToADeadline
        expr: increase(verifier_blocks_left_bucket{le=~"3(\\.0)?"}[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: A {{ $labels.message }} landed with three blocks or fewer to spare.

      - alert: VerifierKeepsFailing
        expr: increase(verifier_faults_total[15m]) > 5
        labels: {severity: ticket}
        annotations:
          summary: The node's {{ $labels.part }} keeps failing. See the log.

      - alert: VerifierRescuesItself
        expr: increase(verifier_self_rescues_total[6h]) > 5
        labels: {severity: ticket}
        annotations:
          summary: The Builders often fail to relay our {{ $labels.message }}.

      - alert: VerifierEndpointFailing
        expr: verifier_endpoints_failing > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: An endpoint of the chain is being passed over, so there may be no fallback. See the log.

      - alert: VerifierStreamMissing
        expr: verifier_streams_missing > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: A Builder's Tasks are not being heard of. Run `verifier doctor`.

      - alert: VerifierOutvoted
        expr: increase(verifier_rounds_total{agreement="outvoted"}[1d]) > 2
        labels: {severity: ticket}
        annotations:
          summary: The other Verifiers keep reaching another verdict, so these duties pay nothing.

      - alert: VerifierDisputedTask
        expr: increase(verifier_disputed_total[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: The chain passed a Task that our assessment rejects. Run `verifier board`.

      - alert: VerifierFeesLow
        expr: verifier_fee_balance < 5 * verifier_fees_needed
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The service account is running out of fees.

      - alert: VerifierBondLow
        expr: verifier_bond < verifier_bond_needed
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The bond in effect is too small for a duty. Run `verifier operator status`.

      - alert: VerifierSupportLapsing
        expr: verifier_support_seconds_left < 2 * 86400
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: A model's support lapses within two days. Run `verifier operator status`.

      - alert: VerifierSlowToStart
        expr: verifier_start_seconds > verifier_commit_window_seconds / 2
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: A start takes over half the commit window, so a crash would probably cost a jailing.
