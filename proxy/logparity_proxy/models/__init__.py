"""Knows which models the upstream serves, and what each was found to do.

A `registry` holds that for one run of the upstream's process. `readiness` waits for the first probe, starts a new
registry when the upstream restarts, and probes again when a reply does not fit the profile.
"""
