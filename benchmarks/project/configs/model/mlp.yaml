name: mlp
_target_: work.mlp
