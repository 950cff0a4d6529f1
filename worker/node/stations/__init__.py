"""Stations: each model, bank and guest task has one, which runs its jobs."""
