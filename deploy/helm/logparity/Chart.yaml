apiVersion: v2
name: logparity
description: Stateless logparity replicas in front of a model server's Service
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep action.
kubeVersion: ">=1.30.0-0"
