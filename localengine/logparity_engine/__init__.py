"""The reference backend: any transformers causal language model, in float32."""
