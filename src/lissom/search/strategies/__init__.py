"""The sources of candidates. A new lever is a file here, with its steps, and a name in this list."""

from lissom.search.state import Strategy
from lissom.search.strategies.gate import Gating
from lissom.search.strategies.prune import Pruning
from lissom.search.strategies.quantize import Quantization
from lissom.search.strategies.resize import Resizing
from lissom.search.strategies.students import Students

# In the order in which they run.
STRATEGIES: tuple[type[Strategy], ...] = (Quantization, Students, Pruning, Resizing, Gating)
