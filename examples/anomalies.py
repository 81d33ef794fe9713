"""A web app that flags unlikely field measurements as they are entered. Start a service first: `emserve up`.

The app asks the service, which knows the newest model. While the service is away, it answers from an export.
"""

from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import FastAPI
from pydantic import BaseModel

import emserve

ALIAS = "penguin-measurements"
RARE = 0.005  # flag what is less likely than all but this share of the training rows


class Measurement(BaseModel):
    bill_length_mm: float
    bill_depth_mm: float
    flipper_length_mm: float
    body_mass_g: float


class Verdict(BaseModel):
    suspicious: bool
    rarity: float


def train(client: emserve.Client, export: Path) -> None:
    model = {"columns": list(Measurement.model_fields), "n_components": [2, 3, 4], "covariance": "full"}
    fit = client.fit(str(files("emserve") / "data/penguins.csv"), model, name=ALIAS)
    client.set_alias(ALIAS, fit)
    fit.export(export)


# A page cannot wait long, so this client gives up at once.
live = emserve.Client(timeout=2, retries=0).model(ALIAS)
with emserve.Client() as client, TemporaryDirectory() as folder:
    train(client, Path(folder, "model.json"))
    fallback = emserve.load(Path(folder, "model.json"))

app = FastAPI()  # serve it with: uvicorn --app-dir examples anomalies:app --port 8001


@app.post("/measurements")
def check(measurement: Measurement) -> Verdict:
    rows = [measurement.model_dump()]
    try:
        scores = live.predict(rows)
    except emserve.Unavailable:
        scores = fallback.predict(rows)
    quantile = scores["density_quantile"][0]
    return Verdict(suspicious=quantile < RARE, rarity=1 - quantile)


if __name__ == "__main__":
    entries: dict[str, list[float]] = {
        "an ordinary Adelie": [39, 18.3, 190, 3700],
        "mass in kilograms": [39, 18.3, 190, 3.7],
        "each value usual, but not together": [36, 20, 225, 3300],
    }
    for story, values in entries.items():
        verdict = check(Measurement(**dict(zip(Measurement.model_fields, values, strict=True))))
        print(f"{story}: {'suspicious' if verdict.suspicious else 'accepted'}")
