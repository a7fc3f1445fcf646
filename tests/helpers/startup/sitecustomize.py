"""Python imports this in every process that a test starts.

Importing torch takes much of the suite's time, and a third of that goes on searching for garbage.
"""

import gc

gc.set_threshold(200_000)
