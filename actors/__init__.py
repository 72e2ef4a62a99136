"""The code that uses Ray: the engine, the actors and the metrics."""
