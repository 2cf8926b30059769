"""The paths that the proxy serves. Those that copy a server's API are also the ones called on that server."""

# OpenAI's
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
MODELS = "/v1/models"

# vLLM's
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"
TOKENIZER_INFO = "/tokenizer_info"
INFERENCE = "/inference/v1/generate"
SERVER_HEALTH = "/health"
VERSION = "/version"

# SGLang's
GENERATE = "/generate"
MODEL_INFO = "/get_model_info"
SCORE = "/v1/score"

# Relayed as they are
MESSAGES = ("/v1/messages", "/v1/messages/count_tokens")
RERANK = ("/rerank", "/v1/rerank", "/v2/rerank")
INFORMATION = ("/load", "/api/version", "/api/tags", "/api/ps")

# Our own
CHOICES = "/v1/choices"
VOCABULARY = "/vocabulary"
CAPABILITIES = "/capabilities"
HEALTH = "/healthz"
READINESS = "/readyz"
METRICS = "/metrics"
OWN_METRICS = "/logparity/metrics"  # also where /metrics is the server's

# The contract holds on these, and orchestrators rely on them, so no option hands one to the server.
RESERVED = (CHAT, COMPLETIONS, RESPONSES, CHOICES, GENERATE, SCORE, INFERENCE, HEALTH, READINESS, OWN_METRICS)
