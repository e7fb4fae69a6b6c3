"""Offline evaluation of a model on a cohort's held-out trials, as in Table 1 of Ruotsalo et al. (2023)."""
