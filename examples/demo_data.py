"""Write a generated table of deliveries as a CSV file.

It has what real tables have: text, gaps, skew, a threshold, and columns that do not matter.

Usage: python examples/demo_data.py [deliveries.csv]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd


def deliveries(count=1200):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "distance_km": random.lognormal(1.2, 0.6, count).round(1),
            "hour": random.uniform(6, 22, count).round(1),
            "weight_kg": random.lognormal(1.5, 1.1, count).round(1),
            "floor": random.integers(0, 9, count),
            "vehicle": random.choice(["bicycle", "scooter", "van"], count),
            "weather": random.choice(["dry", "rain", "snow"], count, p=[0.6, 0.3, 0.1]),
            "price": random.lognormal(3.5, 1, count).round(2),
            "payment": random.choice(["card", "cash", "invoice"], count),
            "customer_age": random.integers(18, 80, count),
            "earlier_orders": random.geometric(0.1, count),
            "rating": np.where(random.random(count) < 0.3, np.nan, random.integers(1, 6, count)),
            "temperature": random.normal(12, 8, count).round(1),
        }
    )
    rush = np.exp(-((table.hour - 8.5) ** 2) / 1.5) + np.exp(-((table.hour - 17.5) ** 2) / 2)
    pace = table.vehicle.map({"bicycle": 3.5, "scooter": 2.2, "van": 1.8})
    pace += rush * table.vehicle.map({"bicycle": 0.3, "scooter": 2.0, "van": 5.0})
    pace *= table.weather.map({"dry": 1.0, "rain": 1.15, "snow": 1.5})
    # A heavy parcel takes two trips up the stairs.
    stairs = table.floor * np.where(table.weight_kg > 10, 2.0, 0.5)
    minutes = (5 + pace * table.distance_km + stairs) * random.lognormal(0, 0.07, count)
    return table.assign(minutes=minutes.round(1))


def main(path: str = "deliveries.csv") -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    deliveries().to_csv(path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
