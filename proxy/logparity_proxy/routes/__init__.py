"""The handlers, one module for each API.

A handler parses its request, calls `generation` or `choices`, and returns a response in its API's shape. It raises
`ApiError` for anything else. By the time that it runs, the middleware in `web` has admitted the request.
"""
