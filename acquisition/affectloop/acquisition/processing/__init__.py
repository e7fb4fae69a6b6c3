"""The pipeline that joins the per-sample and per-epoch stages, and its offline reference in MNE."""
