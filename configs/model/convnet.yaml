name: convnet
_target_: snaplaunch.tasks.convnet.convnet
width: 32
dropout: 0.3
classes: 10
