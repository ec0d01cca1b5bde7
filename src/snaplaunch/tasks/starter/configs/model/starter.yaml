name: mlp
_target_: starter.network
width: 32
