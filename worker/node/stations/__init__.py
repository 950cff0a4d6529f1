"""Stations: each model and bank has one, where its jobs wait and run."""
