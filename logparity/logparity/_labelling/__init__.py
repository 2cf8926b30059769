"""Labelling a data set.

A `task` says what is asked about each row, as `flags` or a `task_file` (`sandbox`) describe it, and `survey` holds it
against the rows. `run` makes a result of the replies, and `tally` counts those. `labelling` offers all that to a job.
"""
