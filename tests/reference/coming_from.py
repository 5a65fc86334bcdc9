"""Adds statsmodels' fit to coming-from.json. Run it from this folder, after coming_from.R."""

import json
from pathlib import Path

if __name__ == "__main__":
    import pandas as pd
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    path = Path("coming-from.json")
    stored = json.loads(path.read_text())
    fit = OrderedModel.from_formula("y ~ x + z", pd.DataFrame(stored["table"]), distr="logit").fit(method="newton")
    stored["statsmodels"] = fit.params.tolist()
    path.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
