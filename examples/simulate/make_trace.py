"""Prints trace.csv: a day of services, of jobs that peak at noon, and one spike in the evening."""

from random import Random

HOUR = 3600
DAY = 24 * HOUR
SIZES = [(1, 4), (2, 4), (2, 8), (4, 8), (4, 16), (8, 32)]

chance = Random(7)
stays = [("service", 0.0, DAY) for _ in range(12)]
stays += [("job", chance.triangular(0, DAY), chance.expovariate(1 / (2 * HOUR))) for _ in range(240)]
stays += [("spike", 19 * HOUR + chance.uniform(0, 600), chance.uniform(0.3, 1) * HOUR) for _ in range(40)]

print("name,cpu,memory,start,end")
for number, (kind, start, length) in enumerate(sorted(stays, key=lambda stay: stay[1]), 1):
    cpu, memory = chance.choice(SIZES)
    end = start + 300 + length
    print(f"{kind}-{number},{cpu},{memory}Gi,{start:.0f},{f'{end:.0f}' if end < DAY else ''}")
