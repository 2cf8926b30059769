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
          image: tgi-nonroot:3.3.7 # from the Dockerfile beside this file
          # TGI has no alias: it serves a model under its path, which from here is just the name.
          workingDir: /models
          args:
            - --model-id=$(SERVED_NAME)
            - --hostname=127.0.0.1
            - --port=8000
            - --usage-stats=off
            # Without these, the proxy must refuse long lists and most prompt scores.
            - --max-top-n-tokens=20
            - --enable-prefill-logprobs
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: logparity, key: upstream-api-key}
