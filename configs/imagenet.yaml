# For examples/train_imagenet.py. Batch sizes are per rank.
settings:
  root: ???  # A folder or an s3:// prefix that holds train-* and validation-*.
  model: resnet50
  classes: 1000
  size: 224
  resize: 256
  precision: bfloat16  # Or float16, for GPUs before Ampere, or float32.
  epochs: 90
  warmup_epochs: 5
  learning_rate: 0.1  # For a batch of 256 over all ranks. It is scaled to the real one.
  checkpoint: out/imagenet/checkpoint.pt  # Every rank reads it. If it exists, the run resumes.
  checkpoint_every: 1000  # Steps.
  stop_after: null  # Save and stop after this many steps, to fit a queue's time limit.

data:
  train:
    source:
      type: tfrecord
      path: ${settings.root}/train-*
      features: &features
        - {type: Image, key: image/encoded}
        - {type: Int64, key: image/class/label, offset: -1}
    transforms:
      - RandomResizedCrop: {size: "${settings.size}"}
      - RandomHorizontalFlip
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - &normalize
        Normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    loader: {batch_size: 256, shuffle: true, seed: 0, last_batch: drop, device: auto, memory_format: channels_last}
  validation:
    source:
      type: tfrecord
      path: ${settings.root}/validation-*
      features: *features
    transforms:
      - Resize: {size: "${settings.resize}"}
      - CenterCrop: {size: "${settings.size}"}
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - *normalize
    loader: {batch_size: 256, device: auto, memory_format: channels_last}
