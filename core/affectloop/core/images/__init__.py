"""Image sets, their published norms, exclusion lists, and fixations on images."""
