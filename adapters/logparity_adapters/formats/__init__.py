"""Finds out how a model writes its thoughts and its tool calls. No model's name or type plays a part.

A chat template shows the format, since it writes an earlier reply as the model was trained to. So `samples` has sample
replies rendered, and `finding` reads the delimiters off them. `json_calls` derives the form of a call whose arguments
are JSON. `known` lists what cannot be derived, and such a form counts only if it reads the samples back exactly.
"""
