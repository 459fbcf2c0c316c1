from .budget import cost_budget as cost_budget
from .case import MultiProcessTestCase as MultiProcessTestCase
from .leaks import assert_no_leak as assert_no_leak
from .plaintext import assert_matches_plaintext as assert_matches_plaintext
from .watching import public_output as public_output
