"""The classifiers. `registry` maps each value of the setting `decoder.model` to its module."""
