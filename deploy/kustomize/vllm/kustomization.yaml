apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -vllm
labels:
  - pairs: {app.kubernetes.io/instance: logparity-vllm}
    includeSelectors: true
patches:
  - path: server.yaml
