# For examples/train_lightning.py and train_tensorflow.py. `python examples/synthetic.py out/data` makes the data.
settings:
  root: out/data/shapes
  classes: 4
  epochs: 5
  learning_rate: 0.003

data:
  train:
    source:
      type: tfrecord
      path: ${settings.root}/train-*
      features: &features
        - {type: Image, key: image/encoded}
        - {type: Int64, key: image/class/label, offset: -1}
    transforms:
      - RandomResizedCrop: {size: 32, scale: [0.4, 1.0]}
      - RandomHorizontalFlip
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - &normalize
        Normalize: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
    loader: {batch_size: 32, shuffle: true, seed: 0, memory_format: channels_last}
  validation:
    source:
      type: tfrecord
      path: ${settings.root}/validation-*
      features: *features
    transforms:
      - Resize: {size: 36}
      - CenterCrop: {size: 32}
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - *normalize
    loader: {batch_size: 128, memory_format: channels_last}
