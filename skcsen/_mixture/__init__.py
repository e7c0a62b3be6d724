"""Gaussian mixture models of signals: fitting, and closed-form posterior inference."""
