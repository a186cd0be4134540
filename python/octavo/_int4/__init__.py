"""4-bit weights in QServe's format."""
