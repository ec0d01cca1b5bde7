"""The checkpoint store: manifests, the encoding of state, and files of weights."""
