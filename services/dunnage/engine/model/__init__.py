"""Questions about single records, such as what a workload is charged or whether a selector matches a node."""
