"""The capture: find what has changed under some roots since set-up, save it, and put it back.

`objects` says what any object consists of. `baseline` keeps a shallow copy of each object that
set-up has built, and finds what differs from it. `packing` pickles the new values, `entries` is
their stored form, and `restoring` puts them back. `changes` has the `Capture` that uses them all.
"""
