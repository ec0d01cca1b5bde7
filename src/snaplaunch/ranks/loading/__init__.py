"""Bring a data loader back to the middle of an epoch.

A loader cannot say where it is. But its order follows from its own state at the start of the pass,
and from the random numbers that its sampler drew. So a resume runs the sampler again up to its
place, loads nothing on the way, and gives each worker the generators that it had. Only a stream is
read again.
"""
