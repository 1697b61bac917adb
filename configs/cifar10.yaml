# For examples/train_cifar.py. Batch sizes are per rank.
settings:
  root: out/cifar
  torchvision: false  # true: torchvision's dataset and torch's loader, with the same transforms
  seed: 0
  width: 64
  epochs: 20
  learning_rate: 0.01

data:
  train:
    source: {type: cifar10, root: "${settings.root}", train: true, download: true}
    transforms:
      - RandomCrop: {size: 32, padding: 4}
      - RandomHorizontalFlip
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - &normalize
        Normalize: {mean: [0.4914, 0.4822, 0.4465], std: [0.2470, 0.2435, 0.2616]}
    loader: {batch_size: 128, shuffle: true, seed: "${settings.seed}", device: auto}
  test:
    source: {type: cifar10, root: "${settings.root}", train: false, download: true}
    transforms:
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - *normalize
    loader: {batch_size: 512, device: auto}
