# The primary config. A project's own configs/config.yaml starts with the same two lines.
defaults:
  - snaplaunch
  - _self_
