"""What the engine asks of a backend, with the answers that backends share."""
