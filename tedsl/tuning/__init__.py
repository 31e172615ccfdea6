"""The autotuner. Its public names are ``tedsl.tune``, ``tedsl.template`` and the types that they give.

The tuner's own process runs the template and the search, and keeps the records. A candidate leaves it
as data, a graph and a trace, for a worker process to verify, compile, check and time.
"""
