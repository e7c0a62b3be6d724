"""Shared utilities: arrays, validation, batches, model selection and serialisation."""
