# This stands for the Deployment and the Service that you have. Each needs the label `logparity/sidecar`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
  labels: {logparity/sidecar: "true"}
spec:
  selector: {matchLabels: {app: model}}
  template:
    metadata: {labels: {app: model}}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          resources: {limits: {nvidia.com/gpu: 1}}
          lifecycle: {preStop: {sleep: {seconds: 25}}}  # it must outlive the proxy's last requests
---
apiVersion: v1
kind: Service
metadata:
  name: model
  labels: {logparity/sidecar: "true"}
spec:
  selector: {app: model}
  ports: [{name: http, port: 8000, targetPort: 8000}]
