"""The options that change how a plan runs. Each wraps the one executor."""
