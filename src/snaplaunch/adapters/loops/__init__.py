"""The adapter for hand-written training loops, `script_adapter=loop`.

`finding` names the functions that train, and `rewriting` has the loops that call them report to
`following`. `fit` saves between two turns, and leads a resumed script back to that turn. `state`
is what it saves, with `variables`, `iterators` and `files` for what the capture does not reach.
"""
