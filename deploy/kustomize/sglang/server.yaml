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
          image: lmsysorg/sglang:v1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=/models/$(SERVED_NAME)
            - --served-model-name=$(SERVED_NAME)
            - --host=127.0.0.1
            - --port=8000
            - --api-key=$(UPSTREAM_API_KEY)
            # Otherwise each event of a stream repeats all the earlier values.
            - --incremental-streaming-output
          env:
            # Values before temperature, which spares the proxy a rescoring.
            - {name: SGLANG_RETURN_ORIGINAL_LOGPROB, value: "1"}
            - name: UPSTREAM_API_KEY
              valueFrom:
                secretKeyRef: {name: logparity, key: upstream-api-key}
