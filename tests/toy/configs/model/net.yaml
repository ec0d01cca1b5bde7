name: net
_target_: toy.Net
width: 600 # over one megabyte, so DDP has several buckets
