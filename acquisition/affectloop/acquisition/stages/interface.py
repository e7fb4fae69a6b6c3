"""The protocol that every processing stage implements."""

from typing import Protocol

from affectloop.acquisition.stages.chunk import Chunk


class Stage[InputT, OutputT](Protocol):
    """One step of a processing chain. `pipeline.py` lists the stages of each chain in order."""

    def process(self, data: InputT, /) -> OutputT:
        """Return the result for `data`, without modifying `data`."""
        ...


type SampleStage = Stage[Chunk, Chunk]
