name: points
_target_: starter.points
count: 5000
