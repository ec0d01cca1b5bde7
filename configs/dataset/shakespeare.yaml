# Tiny Shakespeare, as collected by Andrej Karpathy in karpathy/char-rnn.
name: shakespeare
_target_: snaplaunch.tasks.text.characters
path: ???
context: 64
held_out: 0.1
