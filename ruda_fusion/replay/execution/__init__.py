"""Compile a recording, and run it on a call's arguments."""
