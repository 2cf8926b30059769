"""Anthropic's Messages API as a form of chat, for trajectories (J8). Elsewhere it is relayed."""
