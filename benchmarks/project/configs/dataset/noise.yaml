name: noise
_target_: work.noise
