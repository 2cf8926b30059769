"""One adapter for each kind of server, and the only code that talks to one."""
