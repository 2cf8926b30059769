"""One adapter for each kind of server, and the only code that talks to one.

`registry` recognises a server and picks its folder. There, `backend` probes a model, and builds the `driver` that
generates and scores on it. `client` carries the calls, and `common` and `tokenizing` hold what adapters share. `local`
makes a backend of the bundled engine, and `scorer` hands one backend's scoring to another.
"""
