"""Tokenizers without transformers: finding their files, reading them, and checking them against a server.

`files` finds them, and `codecs`, `tekken` or `gguf` reads them. `tokenizer` compares the result with the server before
it is used. `template` renders chat prompts, and `endings` those that end with an assistant message.
"""
