"""The same requests at several loads, straight to an engine and through the proxy."""
