# The pod without a model server's image and command. Apply one of the folders beside this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - networkpolicy.yaml
labels:
  - pairs: {app.kubernetes.io/name: logparity}
    includeSelectors: true
configMapGenerator:
  - name: logparity
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - SERVED_NAME=smollm2
