pipeline: spread
autoscaler: {unneededFor: 5m, delayAfterGrowth: 0s}
