"""Intercept ops, track pending storage, and flush."""
