# Extends snaplaunch's config. `snaplaunch launch --cfg job` shows every key.
# Values that you add below win over the groups' files, and lose to `experiment=NAME`.
defaults:
  - snaplaunch
  - _self_
  - override model: starter
  - override dataset: starter
  - override training: starter
