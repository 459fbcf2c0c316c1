"""Finds and explains the step at which the parties went separate ways."""
