"""The forms of a report: terminal, Markdown, JSON, JUnit and HTML.

Each takes the same results. `grouping` sorts them into findings, `symptoms` and `wording` have the sentences that the
forms share, and `plots` the figures of the HTML `page`.
"""
