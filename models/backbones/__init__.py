"""The encoders: from token ids to a state for each marker. Each is a file with its rules."""
