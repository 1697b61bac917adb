# For examples/train_tabular.py. `python examples/synthetic.py out/data` makes the data.
settings:
  root: out/data/clicks
  dense: 13
  sparse: 26
  buckets: 1000  # Embeddings for each sparse column.
  epochs: 5
  learning_rate: 0.02

data:
  train:
    source:
      type: tfrecord
      path: ${settings.root}/train-*
      features: &features
        - {type: Float32, key: dense, shape: ["${settings.dense}"]}
        - {type: Int64, key: sparse, shape: ["${settings.sparse}"]}
        - {type: Int64, key: label}
    loader: {batch_size: 128, shuffle: true, seed: 0, device: auto}
  validation:
    source:
      type: tfrecord
      path: ${settings.root}/validation-*
      features: *features
    loader: {batch_size: 4096, device: auto}
