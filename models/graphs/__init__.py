"""A checkpoint's forward pass, written once over the operations in `ops`."""
