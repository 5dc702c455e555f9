from random import Random

from dunnage.files.storage import folds
from dunnage.files.storage.folds import EncodedState


def test_a_spool_holds_what_an_image_does(monkeypatch):
    monkeypatch.setattr(folds, "_RECORDS_AT_ONCE", 7)
    monkeypatch.setattr(folds, "_MEMORY_KIB", 1)
    chance, image, spooled = Random(1), EncodedState(), folds.Spool()
    keys = [*map(str, range(100)), "01", "1.0", "a\0b", "a\0c", "'; --", "ü"]
    for _ in range(2000):
        place = chance.choice(["nodes", "workloads"]), chance.choice(keys)
        records = {place: chance.choice([b"", chance.randbytes(500)])}
        image.write(records)
        spooled.write(records)
    tables = {}
    for table, part in spooled.parts():
        tables.setdefault(table, {}).update(part)
    assert (tables, spooled.sizes()) == (image.tables, image.sizes())
