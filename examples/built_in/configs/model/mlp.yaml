name: mlp
_target_: curves.mlp
width: 32
