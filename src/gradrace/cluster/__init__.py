"""Races on Dask distributed. Scheduling, retries and transport are all Dask's."""
