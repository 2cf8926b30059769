"""How bytes reach a server: over sockets, or to an ASGI app in this process."""
