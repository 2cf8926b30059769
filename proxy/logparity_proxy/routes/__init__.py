"""The handlers, a module or a folder for each API.

A handler parses its request, calls `generation` or scores options, and returns a response in its API's shape. It raises
`ApiError` for anything else. By the time that it runs, the middleware in `web` has admitted the request.
"""
