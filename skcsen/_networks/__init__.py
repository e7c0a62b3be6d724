"""The only package that imports Keras. Import its modules lazily, at first use."""
