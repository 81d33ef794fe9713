"""The mathematics: numpy and scipy only, with no I/O."""
