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

# SGLang's
GENERATE = "/generate"
MODEL_INFO = "/get_model_info"

# Our own
CHOICES = "/v1/choices"
VOCABULARY = "/vocabulary"
CAPABILITIES = "/capabilities"
HEALTH = "/healthz"
READINESS = "/readyz"
METRICS = "/metrics"
MIDDLEWARE_METRICS = "/logparity/metrics"  # the wrapped app has its own /metrics
