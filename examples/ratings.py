"""Users rate items from 1 to 5. Does a discount raise the rating, and which items are best? The data are simulated."""

import tempfile

import numpy as np
import pandas as pd

import jaxordinal as jo

# Most users rate only a few items. Discounts go more often to poor items, and their true log odds ratio is 0.4.
rng, n_rows, n_users, n_items = np.random.default_rng(0), 100_000, 20_000, 2000
activity, popularity = rng.lognormal(size=n_users), rng.lognormal(size=n_items)
user = rng.choice(n_users, n_rows, p=activity / activity.sum())
item = rng.choice(n_items, n_rows, p=popularity / popularity.sum())
generosity, quality = rng.normal(0, 1, n_users), rng.normal(0, 0.7, n_items)
discount = rng.random(n_rows) < 1 / (2 + np.exp(2 * quality[item]))
liking = 0.4 * discount + generosity[user] + quality[item] + rng.logistic(size=n_rows)
ratings = pd.DataFrame({"user": user, "item": item, "discount": discount})
ratings["stars"] = 1 + np.digitize(liking, [-2.5, -1.3, 0, 1.5])
held_out = rng.random(n_rows) < 0.1
training, testing = ratings[~held_out], ratings[held_out]

# 1. Users and items are crossed random effects. Those must be unrelated to the predictors, and poor items get more
#    discounts, so each item's share of discounts enters too (Mundlak, Econometrica, 1978).
shares = training.groupby("item").discount.mean().rename("share_discounted")
training, testing = (part.join(shares, on="item").fillna(shares.mean()) for part in (training, testing))
fit = jo.fit("stars ~ discount + share_discounted + (1 | user) + (1 | item)", training)
print(fit.summary(), end="\n\n")

# 2. Absorbed items need no such assumption, so they make a check. This slope is averaged over users, and so is flatter.
within = jo.fit("stars ~ discount", training, absorb="item", cluster="user")
pooled = jo.fit("stars ~ discount", training, cluster="item")
models = {"crossed effects": fit, "items absorbed": within, "items ignored": pooled}
print(pd.DataFrame({name: model.odds_ratios().iloc[0] for name, model in models.items()}).T.round(2), end="\n\n")

# 3. An item's mean rating rewards luck and generous users. Its effect is shrunk by how little is known of it.
items = pd.DataFrame({"effect": fit.modes["item"].Intercept + fit.params["share_discounted"] * shares})
items["sd"] = np.sqrt(fit.mode_variances["item"].Intercept)
items[["mean_stars", "ratings"]] = training.groupby("item").stars.agg(["mean", "size"])
print(items.nlargest(5, "effect").round(2), end="\n\n")
agreement = items[["effect", "mean_stars"]].corrwith(pd.Series(quality))
print(f"Correlation with true quality: {agreement.effect:.2f} for effects, {agreement.mean_stars:.2f} for means.\n")

# 4. Held-out ratings show what knowing the user and the item is worth. New ones are integrated over.
print(pd.DataFrame({way: jo.scores(fit, testing, random=way) for way in ("fitted", "average")}).round(3), end="\n\n")

# 5. Any number of pairs can be scored from file to file.
with tempfile.TemporaryDirectory() as folder:
    testing.to_parquet(f"{folder}/pairs.parquet")
    fit.predict(f"{folder}/pairs.parquet", kind="mean", to=f"{folder}/expected.parquet", keep=["user", "item"])
    print(pd.read_parquet(f"{folder}/expected.parquet").head(3).round(2))
