# For examples/several_readers.py. `python examples/synthetic.py out/data` makes the data.
settings:
  root: out/data
  classes: 8
  epochs: 2
  devices: []  # Such as [cuda:0, cuda:1]. By default every GPU, or under torchrun this rank's.

data:
  train:
    source:
      type: mix
      weights: [3, 1]
      datasets:  # Any of tfrecord (local or s3://), folder, cifar10 and cifar100.
        - type: tfrecord
          path: ${settings.root}/shapes/train-*
          features:
            - {type: Image, key: image/encoded}
            - {type: Int64, key: image/class/label, offset: -1}
        - type: tfrecord
          path: ${settings.root}/more-shapes/train-*
          features:
            - {type: Image, key: image/encoded}
            - {type: Int64, key: image/class/label, offset: 3}  # Its classes follow the first reader's.
    transforms:  # For every reader.
      - RandomResizedCrop: {size: 64}
      - RandomHorizontalFlip
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
    loader: {batch_size: 32, shuffle: true, seed: 0, num_workers: 2}  # For each device.
