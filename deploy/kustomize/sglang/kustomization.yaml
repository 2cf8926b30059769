apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -sglang
labels:
  - pairs: {app.kubernetes.io/instance: logparity-sglang}
    includeSelectors: true
patches:
  - path: server.yaml
