# The settings of `dunnage demo`. Timers are seconds where a real fleet's would be minutes.
fleets:
  default:
    platform: simulated
    simulated: {nodes: 4, arrivalsPerSecond: 1.2, lifetime: 12s, spike: 30, spikeEvery: 45s, bootTime: 2s, failureRate: 0.03}
    modes: {descheduler: act, overcommit: observe, packleft: act, autoscaler: act}
    pools:
      - name: general
        max: 10
        template: {capacity: {cpu: 16, memory: 64Gi}, labels: {zone: a}, traits: [CUSTOM_GENERAL]}
    policy:
      watermark: 0.85
      consolidate: true
      overcommit: [{hasTrait: CUSTOM_GENERAL, overcommit: {cpu: 1.25}}]
      packLeft: {fullPercent: 80, numAvoid: 1}
      moves: {coolDown: 8s, perGroup: 2}
      autoscaler: {unneededFor: 3s, delayAfterGrowth: 6s}
