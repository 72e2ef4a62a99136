"""Files in a local folder or an object store, and the credentials for them."""
