"""Analyses that several passes share. They answer questions, and change no graph."""
