# Pipeline, with Cortex's names and fields. A cluster that has Cortex's own definition does not need this one.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pipelines.cortex.cloud
spec:
  group: cortex.cloud
  scope: Cluster
  names: {kind: Pipeline, plural: pipelines, singular: pipeline}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Domain, type: string, jsonPath: .spec.schedulingDomain}
        - {name: Type, type: string, jsonPath: .spec.type}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: How hosts are filtered and ranked for a server, or when a server is moved.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [schedulingDomain, type]
              # Unknown fields are kept, so that the webhook can warn of them.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                schedulingDomain:
                  description: Dunnage skips all but nova.
                  type: string
                type:
                  type: string
                  enum: [filter-weigher, detector]
                description: {type: string}
                ignorePreselection:
                  description: Rank every host, each from a weight of 0, and not only those that Nova offers.
                  type: boolean
                filters: &steps
                  type: array
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name: {type: string}
                      description: {type: string}
                      params: &params
                        type: array
                        items:
                          description: A key with exactly one of the values.
                          type: object
                          required: [key]
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            key: {type: string}
                            boolValue: {type: boolean}
                            intValue: {type: integer}
                            floatValue: {type: number}
                            stringValue: {type: string}
                            stringListValue: {type: array, items: {type: string}}
                            floatMapValue: {type: object, additionalProperties: {type: number}}
                weighers:
                  type: array
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name: {type: string}
                      description: {type: string}
                      multiplier:
                        description: 1 if absent. A negative one turns the preference round.
                        type: number
                      params: *params
                detectors: *steps
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
