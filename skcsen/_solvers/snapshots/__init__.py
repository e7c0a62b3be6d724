"""Solvers for multiple measurement vectors: sets of snapshots that share a support."""
