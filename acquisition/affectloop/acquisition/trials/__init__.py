"""From markers to trials, and from each finished trial to one epoch or one rejection."""
