"""Write this directory's fixtures, except tt_1j.kallen. Run it here, with Kallen 0.3.0 installed."""

import json
from pathlib import Path

import numpy as np
from kallen.learning.edges import Edges, Profile

import kallen

assert kallen.__version__ == "0.3.0"
expected = {}

points = json.loads(Path("../format-1/densities.json").read_text())["points"]
identity_map = kallen.Map(lambda u: u, lambda x: x, lambda x: np.ones(len(x)))
for name in ("coupling", "fitted-maf", "foam", "maf", "multichannel", "vegas"):
    sampler = kallen.load(f"../format-1/{name}.kallen", maps=[identity_map] * 2 * (name == "multichannel"))
    sampler.save(f"{name}.kallen")
    expected[name] = {"points": points, "densities": sampler.density(points).tolist()}

# A periodic column, two nearly equal columns and negative weights need every part of a density model.
rng = np.random.default_rng(1)
first_column = rng.normal(size=4000)
data = np.column_stack([first_column, first_column + 0.01 * rng.normal(size=4000), rng.uniform(0, 1, 4000)])
weights = np.where(first_column > 1, -1.0, 1.0)
model = kallen.fit(data, weights, bounds=[(None, None), (None, None), (0, 1)], periodic=[2], epochs=2, seed=1)
model.save("fitted.kallen")
points = data[np.argsort(first_column)[[400, 2000, 3900]]]
expected["fitted"] = {
    "points": points.tolist(),
    "densities": model.density(points).tolist(),
    "signs": model.sign(points).tolist(),
}

# The profile lowers the rate of events at central rapidity. Fits of small samples produce none.
run = kallen.generate("e+ e- > mu+ mu-", energy=200, cuts={"lepton": {"eta_max": 1}}, events=3000, seed=1)
event_model = kallen.fit_events(run.events, epochs=2, seed=1)
name = next(name for name in event_model.edges.names if name.startswith("1/η"))
profile = Profile(name, np.array([1.0, 3.0]), np.array([0.0, -1.0]))
event_model.edges = Edges(event_model.edges.names, event_model.edges.limits, [profile])
event_model.save("events.model")
events = event_model.sample(200_000, seed=1)
longitudinal_momenta = abs(events.momenta[events.pdg == 13, 3])
expected["events"] = {
    "cross_section": event_model.cross_section,
    "mean_abs_pz": longitudinal_momenta.mean(),
    "mean_abs_pz_error": longitudinal_momenta.std() / len(events) ** 0.5,
}

shards = [
    kallen.generate("tt_1j.kallen", events=20, shard=(index, 4), seed=1, output=f"shard-{index}.lhe.gz", force=True)
    for index in range(2)
]
merged = kallen.merge([shard.output for shard in shards], "merged.lhe")
expected["shards"] = {
    "cross_sections": [shard.cross_section for shard in shards],
    "merged_cross_section": merged.cross_section,
    "merged_error": merged.error,
}
Path("merged.lhe").unlink()
Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
