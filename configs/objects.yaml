# Made-up objects with boxes and masks. Write them with: python examples/synthetic_objects.py out/objects
data:
  train:
    source:
      type: coco
      root: out/objects/pictures
      annFile: out/objects/instances.json
      target_keys: [boxes, labels, masks]
    transforms:
      - RandomZoomOut: {fill: {Image: [123, 117, 104], others: 0}, side_range: [1, 1.5]}
      - RandomIoUCrop: {min_scale: 0.6}
      - Resize: {size: [192, 192]}
      - RandomHorizontalFlip
      - SanitizeBoundingBoxes
    loader: {batch_size: 8, shuffle: true, collate_fn: as_lists} # Or {padded: {multiple: 32}}
