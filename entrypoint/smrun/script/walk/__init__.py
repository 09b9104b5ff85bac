"""Follows a script from its first line, with what is known of each value, and records what it would do.

The walker is one object, built up in layers: State, Calls, Assignments, Expressions, Statements, Program.
It reads both sides of a test that it cannot decide, and a loop's body once. `program.walk` returns the Trace.
"""
