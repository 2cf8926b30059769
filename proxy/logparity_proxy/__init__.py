"""The proxy. It plans from a model's profile alone, and knows no backend.

Start at `app`, which lists the routes and the middleware. Each subpackage imports only from those after it:
`routes`, `web`, `choices`, `generation`, `repairs`, `planning`, `models`.
"""
