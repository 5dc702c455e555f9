# For tests only: NeonVM's two kinds under their real names. A VirtualMachine's fields are not checked.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualmachines.vm.neon.tech
spec:
  group: vm.neon.tech
  scope: Namespaced
  names: {kind: VirtualMachine, plural: virtualmachines, singular: neonvm}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualmachinemigrations.vm.neon.tech
spec:
  group: vm.neon.tech
  scope: Namespaced
  names: {kind: VirtualMachineMigration, plural: virtualmachinemigrations, singular: neonvmm}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [vmName]
              properties:
                vmName: {type: string, minLength: 1}
                preventMigrationToSameHost: {type: boolean, default: true}
                completionTimeout: {type: integer, default: 3600}
                incremental: {type: boolean, default: true}
                allowPostCopy: {type: boolean, default: false}
                autoConverge: {type: boolean, default: true}
                maxBandwidth: {x-kubernetes-int-or-string: true, default: 1Gi}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
