"""Every interpreter that the tests start imports this first.

The cycle collector then takes 6% of the time that importing Megatron needs, against 15% at the threshold of 700.
"""

import gc

gc.set_threshold(50_000)
