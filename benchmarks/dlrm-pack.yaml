pipeline: pack
consolidate: true
moves: {perFleet: 100, perNode: 8, perGroup: 10}
autoscaler: {useBelow: 0.75, unneededFor: 5m, delayAfterGrowth: 0s}
