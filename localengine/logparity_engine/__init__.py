"""The reference backend: any transformers causal language model."""
