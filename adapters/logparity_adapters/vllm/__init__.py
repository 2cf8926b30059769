"""vLLM. Its OpenAI routes can give ids, so they serve as token routes too."""
