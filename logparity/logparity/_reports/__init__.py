"""Shows the documents of `_measuring`: in the terminal, as a page that loads and runs nothing, and as JSON.

Whatever a model, a server or a file has said goes through `text.visible` in both views, and is never read as markup.
"""
