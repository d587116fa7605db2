"""python with_cmdstan.py MODEL, in a directory that holds the compiled model and data.json.

With --diagnostics it prints CmdStan's own summary, which has R-hat and the effective sizes.
"""

import logging
import sys

from chain_summary import print_summary
from cmdstanpy import CmdStanModel

logging.disable(logging.WARNING)
fit = CmdStanModel(exe_file=f"./{sys.argv[1]}").sample("data.json", chains=4, seed=1, show_progress=False)
if "--diagnostics" in sys.argv:
    print(fit.summary(percentiles=(2, 50, 98)))
else:
    is_reported = [not name.endswith("__") and not name.startswith("z[") for name in fit.column_names]
    print_summary([fit.draws()[:, :, is_reported].swapaxes(0, 1)])
