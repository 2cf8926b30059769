"""The process around the proxy.

`proxy` puts the parts together from the `settings`. It is then run by `process` and `workers` for `logparity serve`, by
`middleware` around another app, or by `in_process` for the library.
"""
