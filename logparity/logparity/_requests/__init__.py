"""How the library reaches a model.

A `connection` to an `address` speaks the contract's routes: to a proxy over sockets, or to one that it starts in this
process, in front of a bare server or the engine. It lives on the `background` loop. `asking` sends JSON on it, with
`pacing` for a busy server, and `bridges` lend it to other HTTP clients.
"""
