"""The tables of short runs on real pairs. In one process, the runs share the encoder's work."""

import guidance
import retrieval
from runs import arguments

if __name__ == "__main__":
    given = arguments(__doc__)
    for experiment in (guidance, retrieval):
        experiment.main(given)
