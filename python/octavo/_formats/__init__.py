"""How each family of checkpoints stores its weights. Nothing here knows of models."""
