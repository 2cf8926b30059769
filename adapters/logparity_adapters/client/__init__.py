"""The one place that speaks HTTP to a server.

Adapters call `upstream.Upstream`, which adds time-outs, the size limit and retries, and raises what `reading` makes of
a server's errors. It sends httpx requests on an httpx transport: `sockets`, with `restarts` to notice those, or
`in_process` for an ASGI app that the middleware wraps.
"""
