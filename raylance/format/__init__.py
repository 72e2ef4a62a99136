"""All that depends on pylance's private names, bytes and error texts."""
