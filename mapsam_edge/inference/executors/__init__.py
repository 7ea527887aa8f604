"""Executors of a `BatchJob`: threads, processes or a Dask cluster."""
