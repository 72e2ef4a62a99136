"""Arrays in, arrays out: nothing here knows Lance or Ray."""
