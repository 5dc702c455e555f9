apiVersion: v2
name: dunnage
description: An event-driven placement control plane for fleets of VMs and pods
type: application
version: 0.1.0
appVersion: 0.1.0
