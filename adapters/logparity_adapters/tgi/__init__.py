"""Text Generation Inference. `/generate` gives ids, but takes only text and reports values after sampling."""
