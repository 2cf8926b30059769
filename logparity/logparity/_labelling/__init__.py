"""Labelling a data set.

A `job` takes each row of its `inputs` through a `task`, which flags (`template`) or a `task_file` (`sandbox`) describe.
`survey` finds the faults of the whole run first. `run` asks the proxy (`asking`, `pacing`) and makes a result of the
replies. Results go to the `journal` in input order, which `resuming` holds against the input, and from there to
`exports`. `tally` counts them. A row may name `pictures`, and `folders` of them are inputs too.
"""
