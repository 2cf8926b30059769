"""Shows results: in the terminal, in a `notebook`, and as a page that loads and runs nothing.

Whatever a model, a server or a file has said goes through `text.visible` in every view, and is never read as markup.
"""
