"""The paths that the proxy serves. Those that copy a server's API are also the ones called on that server."""

# OpenAI's
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
MODELS = "/v1/models"
DECISIONS = "/v1/decisions"

# TypeSafe's
SYSTEM_ONE = "/v1/systemone"

# llama.cpp's, which have shapes of their own. Elsewhere they are OpenAI's.
SHORT_COMPLETIONS = "/completions"
SHORT_EMBEDDINGS = "/embeddings"

# vLLM's
CHAT_BATCH = "/v1/chat/completions/batch"
INVOCATIONS = "/invocations"
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"
TOKENIZER_INFO = "/tokenizer_info"
INFERENCE = "/inference/v1/generate"
SERVER_HEALTH = "/health"
VERSION = "/version"

# SGLang's
GENERATE = "/generate"
MODEL_INFO = "/model_info"
OLD_MODEL_INFO = "/get_model_info"
SCORE = "/v1/score"
UPDATE_WEIGHTS = "/update_weights_from_disk"

# Relayed as they are
MESSAGES = ("/v1/messages", "/v1/messages/count_tokens")
RERANK = ("/rerank", "/v1/rerank", "/v2/rerank")
INFORMATION = ("/load", "/api/version", "/api/tags", "/api/ps")
MORE_INFORMATION = ("/props", "/info")
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations", "/audio/transcriptions")

# Relayed where they ask for no values
NATIVE = (
    *("/cohere/v2/chat", "/pooling", "/classify", "/score", "/v2/embed"),  # vLLM
    *("/v1/chat/completions/render", "/v1/completions/render", "/v1/responses/render", "/v1/messages/render"),
    *(
        "/encode",
        "/v1/classify",
        "/v1/tokenize",
        "/v1/detokenize",
        "/parse_function_call",
        "/separate_reasoning",
    ),  # SGLang
    *("/completion", "/infill", "/embedding", "/reranking", "/v1/reranking", "/apply-template"),  # llama.cpp
    *("/chat/completions/input_tokens", "/v1/chat/completions/input_tokens", "/responses/input_tokens"),
    *("/v1/responses/input_tokens", "/v1/audio/speech", "/audio/speech", "/tts"),
    *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/api/show"),  # Ollama
    "/chat_tokenize",  # TGI
)

# Our own
HOME = "/"
OPENAPI = "/openapi.json"
CHOICES = "/v1/choices"
TRAJECTORIES = "/trajectories"
VOCABULARY = "/vocabulary"
CAPABILITIES = "/capabilities"
HEALTH = "/healthz"
READINESS = "/readyz"
METRICS = "/metrics"
OWN_METRICS = "/logparity/metrics"  # also where /metrics is the server's

# The contract holds on these, and orchestrators rely on them, so no option hands one to the server.
RESERVED = (CHAT, COMPLETIONS, RESPONSES, CHOICES, GENERATE, SCORE, INFERENCE, HEALTH, READINESS, OWN_METRICS)
# With the header of a trajectory, these are either its turns or refused.
GENERATING = frozenset(
    {CHAT, RESPONSES, MESSAGES[0], "/chat/completions", "/responses", COMPLETIONS, SHORT_COMPLETIONS, CHAT_BATCH}
    | {INVOCATIONS, INFERENCE, GENERATE, "/completion", "/infill", "/api/chat", "/api/generate", "/cohere/v2/chat"}
)
