"""Decoders that are trained for one operator, and matrices that are trained with them.

Each computation is written once, for an array module ``xp``: NumPy for prediction, and
``keras.ops`` for training and export.
"""
