"""All that knows Ray: the engine, the coordinator actor and the commit actor."""
