# The documentation text that ships with Python. Set `path` to use a text file in its place.
name: pydoc
_target_: snaplaunch.tasks.text.characters
context: 64
held_out: 0.1
