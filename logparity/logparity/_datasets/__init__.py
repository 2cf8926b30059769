"""Takes each row of a data set through a `task`: labelling (in `_labelling`) or `scoring`.

A `job` reads its `inputs`, and has a `survey` find the faults of the whole run first. Results go to the `journal` in
input order, which `resuming` and `review` hold against the input and the model, and from there to `exports`. `stage`
does the same work for Ray. A row may name `pictures`, and `folders` of them are inputs too.
"""
