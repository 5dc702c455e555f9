# The settings of every worker in docker-compose.yml. Workers read them when they start.
fleets:
  default:
    # Whoever publishes events is the platform. With `simulated`, the fleet is busy by itself.
    platform: events
