# Has the api check each Pipeline before it is stored. It needs a Service in front of `api.https`, and under
# clientConfig the `caBundle` of that certificate.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: dunnage-pipelines
webhooks:
  - name: pipelines.dunnage.cortex.cloud
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 10
    # A bad pipeline that gets in while the api is away is still never put in force.
    failurePolicy: Ignore
    clientConfig:
      service:
        namespace: dunnage
        name: dunnage-api
        port: 9443
        path: /validate-cortex-cloud-v1alpha1-pipeline
    rules:
      - apiGroups: [cortex.cloud]
        apiVersions: [v1alpha1]
        resources: [pipelines]
        operations: [CREATE, UPDATE]
