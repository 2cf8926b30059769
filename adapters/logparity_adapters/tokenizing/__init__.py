"""Tokenizers without transformers: finding their files, reading them, and checking them against a server.

`files` finds them, and `codecs` or `gguf` reads them. `tokenizer` compares the result with the server before it is
used, and `template` renders chat prompts.
"""
