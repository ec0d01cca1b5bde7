name: points
_target_: toy.points
count: 100
held_out: 37
augment:
  _target_: toy.Jitter
