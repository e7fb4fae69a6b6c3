"""Priors from other participants' trials, and the checks that keep a scored recording out of its own prior."""
