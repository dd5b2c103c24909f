"""Move between efevi and pymdp. Needs the `pymdp` extra, which loads only when it is used."""

from efevi.interop.comparison import Comparison, compare
from efevi.interop.hook import policy_search
from efevi.interop.reading import from_pymdp, plan_options
from efevi.interop.writing import to_pymdp

__all__ = ["Comparison", "compare", "from_pymdp", "plan_options", "policy_search", "to_pymdp"]
