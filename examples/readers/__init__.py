"""Reads users' files for all the examples, with one library call for each format.

A reader raises OSError or ValueError, whose message names the cause and any option that settles it.
"""
