"""A simulated participant wearing a simulated Brite-24. All of its output is marked as simulated.

`study` schedules the trials and `signal_model` generates the optical density. `oxysoft_stream` converts that to
records, and `snirf_export` to a file. A seed determines the output, so the order of random draws must not change.
"""
