# For a cluster without the hub: the claim `models` already has the files, in a folder named as SERVED_NAME.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/name=logparity}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: logparity
      spec:
        template:
          spec:
            initContainers:
              - {name: download, $patch: delete}
            volumes:
              - name: models
                emptyDir: null
                persistentVolumeClaim: {claimName: models, readOnly: true}
