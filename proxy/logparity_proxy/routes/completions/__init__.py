"""OpenAI's chat and legacy completions.

`handler` relays a request or has it generated. `writer` joins the choices in one reply, `rendering` writes each of
them, and `chat_entries` writes their entries.
"""
