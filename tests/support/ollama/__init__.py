"""Ollama from 0.30 on the wire, faults included, over a real llama-server.

It was written from Ollama's source at 0.33 and shares no code with the adapter that it tests. Comments name the source
file that a rule follows. `llama_server` has what Ollama keeps of that server's replies, and `mlx` its runner for
safetensors models, with transformers in the place of MLX.

Conversations are rendered with the model's own Jinja template, as for a GGUF file that was imported without a TEMPLATE.
Go templates, Ollama's own parsers, images and its OpenAI completions are not simulated.
"""
