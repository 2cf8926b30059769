"""Tokenizers without transformers: finding their files, reading them, and checking them against a server.

`files` finds them, in a folder or through `hub`. `codecs` reads them, with `tekken`, `tiktoken` or `gguf` for the
formats that must be rebuilt. `tokenizer` compares the result with the server before it is used. `template` renders
chat prompts, and `endings` those that end with an assistant message.
"""
