"""Two small published tables, with their levels in order."""

from importlib.resources import files

import pandas as pd


def wine() -> pd.DataFrame:
    """72 ratings of the bitterness of white wine, by 9 judges who each tasted 8 bottles.

    `rating` runs from 1 (least bitter) to 5. `temp` (cold, warm) and `contact` between juice and
    skins (no, yes) were set while the grapes were crushed, with two bottles for each combination.

    Source: Randall (1989), The analysis of sensory data by generalised linear model, Biometrical
    Journal. The figures are those of `wine` in R's ordinal package.
    """
    levels = {"temp": ["cold", "warm"], "contact": ["no", "yes"]}
    return _read("wine", "rating", [1, 2, 3, 4, 5], levels)


def housing() -> pd.DataFrame:
    """The satisfaction of 1,681 Copenhagen householders with their housing, as 72 counts.

    `sat` is the response and `freq` its frequency. The predictors are the `type` of dwelling, the
    residents' perceived influence on its management (`infl`), and their contact with each other (`cont`).

    Source: Madsen (1976), Scandinavian Journal of Statistics 3, 97-106; Cox and Snell (1984),
    Applied Statistics. The figures are those of `housing` in R's MASS package.
    """
    grades = ["Low", "Medium", "High"]
    levels = {"infl": grades, "type": ["Tower", "Apartment", "Atrium", "Terrace"], "cont": ["Low", "High"]}
    return _read("housing", "sat", grades, levels)


def _read(name: str, response: str, order: list[int] | list[str], factors: dict[str, list[str]]) -> pd.DataFrame:
    with files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        table = pd.read_csv(file)
    types = {column: pd.CategoricalDtype(levels) for column, levels in factors.items()}
    return table.astype(types | {response: pd.CategoricalDtype(order, ordered=True)})
