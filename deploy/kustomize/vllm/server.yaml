apiVersion: apps/v1
kind: Deployment
metadata:
  name: logparity
spec:
  template:
    spec:
      initContainers:
        - name: download # a patch moves what it names to the front, and the download must stay first
        - name: server
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - /models/$(SERVED_NAME)
            - --served-model-name=$(SERVED_NAME)
            - --host=127.0.0.1
            - --port=8000
          env:
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: logparity, key: upstream-api-key}
          # The user that the image provides.
          securityContext: {runAsUser: 2000, runAsGroup: 0}
