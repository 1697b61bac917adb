"""Lightning, Fabric, Accelerate, Hugging Face's Trainer and timm, with torch's loader as the oracle."""
