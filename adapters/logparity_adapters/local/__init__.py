"""The bundled engine as one more backend. Importing its modules needs the `engine` extra.

`conversation` makes a prompt of messages and tools. `formats` finds out from the chat template how the model writes
thoughts and calls; `rules` then writes a grammar for a reply in that format, and `reader` parses the reply.
"""
