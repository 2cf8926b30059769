"""The forms of a report: terminal, JSON, JUnit and HTML.

Each takes the same results. `wording` has the sentences that they share, and `plots` the figures of the HTML `page`.
"""
