"""The flat data that crosses the seams between the engine, the compiler and the reports.

An `OpCall` is a call before inference, and an `Op` the same call after it. A `Trace` is the ops of
one flush. A `Template` is what the compiler makes of a trace, and a `Plan` a template with its
sizes filled in.
"""
