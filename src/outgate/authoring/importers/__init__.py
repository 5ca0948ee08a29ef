"""Turns other tools' allowlists into policies. What is not carried over exactly is always reported."""
