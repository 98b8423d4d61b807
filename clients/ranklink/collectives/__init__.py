"""Turns a collective call into one rank's schedule, with no I/O.

`selection` picks an algorithm for each level of the `layout`. `scheduler` builds the schedule:
`patterns` say who sends which slice to whom, `compose` joins the levels, and `addressing` finds the
memory. `program` writes the result for the native module.
"""
