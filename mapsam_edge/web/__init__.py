"""The HTTP servers: the prediction API (`serve`) and the studio."""
