# Fill nodes, and move workloads to empty those that fall out of use.
pipeline: pack
consolidate: true
moves: {perNode: 4}
autoscaler: {unneededFor: 5m, delayAfterGrowth: 5m}
