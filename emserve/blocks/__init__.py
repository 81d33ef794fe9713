"""From a table to blocks of encoded rows, for fitting and for prediction."""
