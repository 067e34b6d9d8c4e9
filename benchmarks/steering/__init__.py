"""Steering: error against closed forms and against a peer, and every method on images."""
