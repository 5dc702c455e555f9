# One fleet that other systems publish to, with every worker acting.
fleets:
  default:
    platform: events
    modes: {descheduler: act, overcommit: act, packleft: act, autoscaler: act}
