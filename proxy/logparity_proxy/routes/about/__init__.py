"""What the proxy says about itself: a `home` page for people, and an `openapi` document for programs."""
