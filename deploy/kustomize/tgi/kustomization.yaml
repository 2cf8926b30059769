apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -tgi
labels:
  - pairs: {app.kubernetes.io/instance: logparity-tgi}
    includeSelectors: true
patches:
  - path: server.yaml
