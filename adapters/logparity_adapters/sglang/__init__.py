"""SGLang. Only `/generate` is right in every release, so everything that can goes there."""
