# docker compose -f deploy/compose.yaml up          the proxy in front of vLLM, on port 8080
# docker compose -f deploy/compose.yaml up engine   the bundled engine alone, on port 8081
name: logparity

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gpu: &gpu
  resources:
    reservations:
      devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

services:
  vllm:
    image: vllm/vllm-openai:v0.32.0
    command: [*model, --port, "8000"]
    environment:
      HF_TOKEN:
      VLLM_NO_USAGE_STATS: "1"
    volumes: ["vllm-cache:/root/.cache"]
    shm_size: 2gb
    deploy: *gpu
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 30m
    restart: unless-stopped

  logparity:
    <<: *confined
    image: logparity:0.1.0
    build: {context: .., dockerfile: deploy/Dockerfile, target: proxy}
    pull_policy: build # no registry has it
    environment:
      HF_TOKEN:
      LOGPARITY_API_KEY:
      LOGPARITY_UPSTREAM: http://vllm:8000
    ports: ["127.0.0.1:8080:8080"]
    # Compose stops in the reverse order, so vLLM outlives the drain.
    depends_on:
      vllm: {condition: service_healthy}
    stop_grace_period: 40s
    restart: unless-stopped

  engine:
    <<: *confined
    profiles: [engine]
    image: logparity-engine:0.1.0
    build: {context: .., dockerfile: deploy/Dockerfile, target: engine}
    pull_policy: build
    environment:
      HF_TOKEN:
      LOGPARITY_API_KEY:
      LOGPARITY_MODEL: *model
    ports: ["127.0.0.1:8081:8080"]
    volumes: ["engine-cache:/cache"]
    deploy: *gpu
    stop_grace_period: 40s
    restart: unless-stopped

volumes:
  engine-cache:
  vllm-cache:
