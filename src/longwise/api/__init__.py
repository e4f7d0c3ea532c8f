"""The public functions, which Python users and the command call. They delegate to the earlier layers."""
