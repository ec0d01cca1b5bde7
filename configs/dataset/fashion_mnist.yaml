# Fashion-MNIST, by Zalando Research. `apt-get install dataset-fashion-mnist` puts it at this path.
name: fashion_mnist
_target_: snaplaunch.tasks.images.idx_folder
path: /usr/share/datasets/fashion-mnist
augment:
  _target_: snaplaunch.tasks.images.FlipAndShift
  pixels: 1
