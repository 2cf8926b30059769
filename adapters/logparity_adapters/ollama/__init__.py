"""Ollama. It takes only text and gives no ids, so tokens are found again from their spelling."""
