# A fleet to practise on. Its simulated platform has no nodes or workloads of its own, and carries out every order.
fleets:
  default:
    platform: simulated
    simulated: {nodes: 0, arrivalsPerSecond: 0}
